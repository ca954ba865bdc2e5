"""verl's contract for a reward function: how it is found, what it is passed and what it may return."""

import inspect
import json
import math
import reprlib
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib.machinery import SourceFileLoader
from importlib.util import module_from_spec, spec_from_loader
from pathlib import Path
from typing import Any

from verl_lite.reward import scorers

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")
BATCH_ARGUMENTS = tuple(f"{name}s" for name in ARGUMENTS)

Outcome = tuple[float, dict[str, Any]] | str  # A score with its extras, or why there is none.


class UnusableFunctionError(Exception):
    """The message says all; a traceback would add nothing."""


@dataclass(frozen=True)
class FunctionSpec:
    path: Path | None  # None is the built-in scorers.
    name: str
    kwargs: dict[str, Any]
    batched: bool

    def __str__(self) -> str:
        return f"{self.name} in {self.path}" if self.path else "the built-in scorer"


def load_function(spec: FunctionSpec) -> Callable[[tuple[Any, ...]], Any]:
    """Import the function, and return a caller that takes the values of `ARGUMENTS` in order."""
    function = _import_function(spec.path, spec.name) if spec.path else scorers.compute_score
    offered = BATCH_ARGUMENTS if spec.batched else ARGUMENTS
    signature = inspect.signature(function)
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in signature.parameters.values())
    wanted = {name: place for place, name in enumerate(offered) if takes_any or name in signature.parameters}
    try:
        signature.bind(**dict.fromkeys([*wanted, *spec.kwargs]))
    except TypeError as error:
        advice = f"It is called by keyword with any of {', '.join(offered)}, and all of its reward_kwargs."
        if set(ARGUMENTS if spec.batched else BATCH_ARGUMENTS) & set(signature.parameters):
            advice += f" Its names suggest reward.reward_manager.name={'naive' if spec.batched else 'batch'}."
        raise UnusableFunctionError(f"its signature {signature} does not fit: {error}.\n{advice}") from None
    return lambda values: function(**{name: values[place] for name, place in wanted.items()} | spec.kwargs)


def _import_function(path: Path, name: str) -> Callable[..., Any]:
    if not path.is_file():
        raise UnusableFunctionError("there is no such file. Check reward.custom_reward_function.path.")
    # Under its own name, so that its neighbours, pickle and multiprocessing find the same module.
    taken = path.stem in sys.modules or path.stem in sys.stdlib_module_names
    loader = SourceFileLoader("custom_reward" if taken else path.stem, str(path))
    module_spec = spec_from_loader(loader.name, loader)
    assert module_spec is not None
    module = sys.modules[loader.name] = module_from_spec(module_spec)
    sys.path.insert(0, str(path.parent))
    loader.exec_module(module)
    if not callable(getattr(module, name, None)):
        defined = [key for key, value in inspect.getmembers(module, inspect.isfunction) if not key.startswith("_")]
        raise UnusableFunctionError(
            f"the file has no such function. It has: {', '.join(defined) or 'none'}. "
            "Check reward.custom_reward_function.name."
        )
    return getattr(module, name)


def read_result(result: Any) -> Outcome:
    is_dict = isinstance(result, Mapping)
    if is_dict and "score" not in result:
        return f"returned a dict with no 'score' key: {reprlib.repr(result)}"
    value = result["score"] if is_dict else result
    try:
        score = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        score = math.nan
    if not math.isfinite(score):
        return f"returned the score {reprlib.repr(value)}, which is not a finite number"
    if not is_dict:
        return score, {"acc": score}
    extras = json.dumps({str(key): item for key, item in result.items() if key != "score"}, default=_plain)
    return score, json.loads(extras, parse_constant=lambda _: None)


def read_batch_result(result: Any, count: int) -> list[Outcome]:
    if isinstance(result, Mapping | str) or not hasattr(result, "__iter__"):
        return [f"returned {reprlib.repr(result)}, not a list with one result for each response"] * count
    outcomes = [read_result(item) for item in result]
    return outcomes if len(outcomes) == count else [f"returned {len(outcomes)} results for {count} responses"] * count


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)
