"""Finds the estimator and the loss, checks their hyperparameters, and writes what they need into the config."""

import inspect
import os
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from pydantic import ConfigDict, ValidationError, create_model

from verl_lite import registry
from verl_lite.config.keys import value_of
from verl_lite.config.roles import ACTOR
from verl_lite.config.schema import Config
from verl_lite.errors import ConfigError

# The key that names a function, its table, and the key of its hyperparameters.
KINDS = (
    ("algorithm.adv_estimator", registry.estimators, "algorithm.adv_kwargs"),
    (f"{ACTOR}.policy_loss.loss_mode", registry.policy_losses, f"{ACTOR}.policy_loss.loss_kwargs"),
)


def settle_plugins(config: Config) -> Config:
    """Defaults are filled in, so that the run's config.yaml records them."""
    _import_library(config)
    values: dict[str, Any] = {}
    needs = set[str]()
    for key, table, kwargs_key in KINDS:
        name = value_of(config, key)
        if name not in table:
            raise ConfigError(f"{key}={name} is not registered. Known: {', '.join(sorted(table))}.")
        values[kwargs_key] = _checked(table[name], name, value_of(config, kwargs_key), kwargs_key)
        on_driver = registry.TOKEN_INPUTS if table is registry.estimators else ("ref_log_probs",)
        needs |= set(registry.needs_of(table[name])) & set(on_driver)
    return config.with_values(values | {"algorithm.extra_passes": sorted(needs)})


def _import_library(config: Config) -> None:
    import_module("verl_lite.algorithms")
    library = config.actor_rollout_ref.model.external_lib
    if not library:
        return
    if os.getcwd() not in sys.path:  # `python -m` puts it there, and the `verl-lite` command does not.
        sys.path.append(os.getcwd())
    # The library is written for workers, so the driver imports it only for a name that it must bring.
    try:
        if any(value_of(config, key) not in table for key, table, _ in KINDS):
            import_module(library)
        elif library not in sys.modules and find_spec(library.partition(".")[0]) is None:
            raise ModuleNotFoundError("no such module is on PYTHONPATH")
    except (Exception, SystemExit) as error:
        raise ConfigError(f"actor_rollout_ref.model.external_lib={library} does not import: {error!r}") from error


def _checked(function: Callable[..., Any], name: str, given: dict[str, Any], key: str) -> dict[str, Any]:
    """The hyperparameters are the function's parameters after `inputs` and `config`."""
    fields: dict[str, Any] = {}
    for one in list(inspect.signature(function).parameters.values())[2:]:
        if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD):
            default = ... if one.default is one.empty else one.default
            usual = {float: float, int: int | float, bool: bool}.get(type(default), Any)
            fields[one.name] = usual if one.annotation is one.empty else one.annotation, default
    # A run's config.yaml lists the defaults, and the function's own need not pass its hints.
    given = {name: value for name, value in given.items() if name not in fields or value != fields[name][1]}
    rules = ConfigDict(extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, protected_namespaces=())
    try:
        checked = create_model(name, __config__=rules, __module__=function.__module__, **fields).model_validate(given)
    except ValidationError as error:
        problems = [f"- {key}.{'.'.join(map(str, one['loc']))}: {one['msg']}." for one in error.errors()]
        raise ConfigError(
            "\n".join([f"{name} takes {', '.join(fields) or 'no hyperparameters'}:", *problems])
        ) from None
    # A default that YAML cannot hold stays with the function.
    return {field: value for field, value in checked if field in given or isinstance(value, int | float | str | None)}
