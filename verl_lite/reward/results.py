"""What a reward function may return, and how that becomes a score with plain extras."""

import math
import reprlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_DEPTH = 32
LARGEST_SCORE = 3.4e38  # Rewards and advantages are kept in float32.

# A score with its extras, or why there is none, or None from one of several functions that does not apply.
Outcome = tuple[float, dict[str, Any]] | str | None


class ImpliedAcc(float):
    """The `acc` of a function that returned a bare number, and so has not said what is right."""


@dataclass(frozen=True)
class RewardResult:
    score: float | None  # None only under `on_error=skip`.
    extras: dict[str, Any] = field(default_factory=dict)


def combined(names: Sequence[str], weights: Sequence[float], outcomes: Sequence[Outcome]) -> RewardResult:
    """With several functions, each one's own score is an extra. A key that an earlier one took gets a prefix."""
    parts = {name: outcome for name, outcome in zip(names, outcomes, strict=True) if isinstance(outcome, tuple)}
    has_failed = any(isinstance(outcome, str) for outcome in outcomes)
    if has_failed or not parts:
        return RewardResult(None)

    extras: dict[str, Any] = {}
    if len(names) > 1:
        extras = {name: score for name, (score, _) in parts.items()}
    for name, (_, own_extras) in parts.items():
        taken = set(extras)
        for key, value in own_extras.items():
            extras[f"{name}.{key}" if key in taken else key] = value
    total = sum(weights[names.index(name)] * score for name, (score, _) in parts.items())
    return RewardResult(total, extras)


def read_result(result: Any, is_a_part: bool = False) -> Outcome:
    if result is None and is_a_part:
        return None
    if isinstance(result, tuple | list) and len(result) == 2 and isinstance(result[1], Mapping):
        result = {**result[1], "score": result[0]}
    is_dict = isinstance(result, Mapping)
    if is_dict and "score" not in result:
        return f"returned a dict with no 'score' key: {reprlib.repr(result)}"
    value = result["score"] if is_dict else result
    score = plain(value)
    while isinstance(score, list) and len(score) == 1:  # Such as a model's output for a batch of one.
        (score,) = score
    if not isinstance(score, int | float):
        return f"returned the score {reprlib.repr(value if score is None else score)}, which is not a finite number"
    if abs(score) > LARGEST_SCORE:
        return f"returned the score {score:g}, which is too large for float32"
    if is_dict:
        return float(score), plain({key: item for key, item in result.items() if key != "score"})
    if is_a_part:
        return float(score), {}
    return float(score), {"acc": ImpliedAcc(score)}


def read_batch_result(result: Any, count: int, is_a_part: bool = False) -> list[Outcome]:
    if isinstance(result, Mapping | str) or not hasattr(result, "__iter__"):
        return [f"returned {reprlib.repr(result)}, not a list with one result for each response"] * count
    outcomes = [read_result(item, is_a_part) for item in result]
    if len(outcomes) != count:
        return [f"returned {len(outcomes)} results for {count} responses"] * count
    return outcomes


def plain(value: Any, parents: tuple[Any, ...] = ()) -> Any:
    """What JSON can hold. An extra is only a diagnostic, so one that cannot be converted never costs the score."""
    if len(parents) > MAX_DEPTH or any(value is parent for parent in parents):
        return "..."
    try:
        return _convert(value, (*parents, value))
    except Exception:
        return f"<{type(value).__name__}>"


def _convert(value: Any, parents: tuple[Any, ...]) -> Any:
    if hasattr(value, "tolist"):
        value = value.tolist()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, Mapping):
        return {plain_text(key): plain(item, parents) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item, parents) for item in value]
    if isinstance(value, int):
        return int(value) if abs(value) <= sys.float_info.max else str(value)
    if hasattr(value, "__float__"):
        try:
            return float(value) if math.isfinite(value) else None
        except TypeError:  # A sympy expression has the method even where it is no number.
            pass
    return plain_text(value)


def plain_text(value: Any) -> str:
    """Half of a surrogate pair could not be written to a file."""
    return str(value).encode(errors="backslashreplace").decode()
