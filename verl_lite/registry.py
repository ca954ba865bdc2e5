"""The decorators with which users add their own code. It imports nothing heavy, so the config rules can read it."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# `verl_lite.algorithms` registers these when it is imported.
GROUP_ESTIMATORS = ("grpo", "grpo_passk", "rloo", "opo", "gpg", "reinforce_plus_plus_baseline", "gdpo")
BUILT_IN_ESTIMATORS = ("gae", "remax", "reinforce_plus_plus", *GROUP_ESTIMATORS)
BUILT_IN_LOSSES = ("vanilla", "gspo", "cispo", "sapo", "geo_mean", "gpg", "clip_cov", "kl_cov")
TOKEN_INPUTS = ("entropy", "old_log_probs", "ref_log_probs")
BUILT_IN_PARSERS = (
    *("hermes", "qwen3_coder", "glm", "llama3_json", "gpt-oss", "granite", "mistral", "olmo3", "lfm2", "gemma4"),
    "tokenizer",
)
TOOL_MARK = "__verl_lite_tool__"

estimators: dict[str, Callable[..., Any]] = {}
policy_losses: dict[str, Callable[..., Any]] = {}
tool_parsers: dict[str, Callable[..., Any]] = {}


def register_adv_est(name: str, needs: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Make `function(inputs, algorithm_config)` available as `algorithm.adv_estimator=name`."""
    return _registrar(estimators, name, BUILT_IN_ESTIMATORS, needs)


def register_policy_loss(name: str, needs: Sequence[str] = ()) -> Callable[[Function], Function]:
    """Make `function(inputs, actor_config)` available as `actor_rollout_ref.actor.policy_loss.loss_mode=name`."""
    return _registrar(policy_losses, name, BUILT_IN_LOSSES, needs)


def register_tool_parser(name: str) -> Callable[[Function], Function]:
    """Make `function(text)`, which returns a list of {"name", "arguments"}, available as `multi_turn.format=name`."""
    return _registrar(tool_parsers, name, BUILT_IN_PARSERS)


def function_tool(name: str | Callable[..., Any] | None = None, *, schema: dict[str, Any] | None = None) -> Any:
    """Offer a function to the model. `name` replaces its own, and `schema` the one from its hints and docstring."""

    def mark(function: Function) -> Function:
        own_name = (schema or {}).get("function", {}).get("name", function.__name__)
        setattr(function, TOOL_MARK, (name if isinstance(name, str) else own_name, schema))
        return function

    return mark(name) if callable(name) else mark


def is_built_in(function: Callable[..., Any]) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("verl_lite.")


def needs_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """What an estimator or a loss has said that it reads as `inputs[name]`."""
    return getattr(function, "verl_lite_needs", ())


def _registrar(
    table: dict[str, Callable[..., Any]], name: str, built_in: tuple[str, ...], needs: Sequence[str] = ()
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        if name in built_in and not is_built_in(function):
            raise ValueError(f"{name!r} is built in; register yours under another name")
        table[name] = function
        if needs:
            function.verl_lite_needs = (needs,) if isinstance(needs, str) else tuple(needs)  # type: ignore[attr-defined]
        return function

    return register
