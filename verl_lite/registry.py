"""Advantage estimators and policy losses by name. It imports nothing heavy, so the config rules can read it."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# `verl_lite.algorithms` registers these when it is imported.
GROUP_ESTIMATORS = ("grpo", "grpo_passk", "rloo", "opo", "gpg", "reinforce_plus_plus_baseline")
BUILT_IN_ESTIMATORS = ("gae", "remax", "reinforce_plus_plus", *GROUP_ESTIMATORS)
BUILT_IN_LOSSES = ("vanilla", "gspo", "cispo", "sapo", "geo_mean", "gpg")

estimators: dict[str, Callable[..., Any]] = {}
policy_losses: dict[str, Callable[..., Any]] = {}


def register_adv_est(name: str) -> Callable[[Function], Function]:
    """Make `function(inputs, algorithm_config)` available as `algorithm.adv_estimator=name`."""
    return _registrar(estimators, name, BUILT_IN_ESTIMATORS)


def register_policy_loss(name: str) -> Callable[[Function], Function]:
    """Make `function(inputs, actor_config)` available as `actor_rollout_ref.actor.policy_loss.loss_mode=name`."""
    return _registrar(policy_losses, name, BUILT_IN_LOSSES)


def _registrar(
    table: dict[str, Callable[..., Any]], name: str, built_in: tuple[str, ...]
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        if name in built_in and not function.__module__.startswith("verl_lite."):
            raise ValueError(f"{name!r} is built in; register yours under another name")
        table[name] = function
        return function

    return register
