"""Statistics of several responses to each of several prompts. Prompts are the independent samples."""

import json
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

import mpmath


@dataclass(frozen=True)
class Answer:
    """`value` is the response's `acc`, or else its score. `prediction` is the scorer's `pred`."""

    value: float
    score: float
    prediction: Any
    length: int
    was_cut_off: bool


Answers = Sequence[Answer]


def summarize(prompts: Sequence[Answers], n: int, threshold: float) -> dict[str, Any]:
    """The standard error is None for a single prompt."""
    means = [mean_of(answers) for answers in prompts]
    every = [one for answers in prompts for one in answers]
    summary: dict[str, Any] = {"mean": fmean(means), "stderr": standard_error(means)}
    for k in pass_sizes(n):
        summary[f"pass@{k}"] = fmean(pass_at(k, [one.value >= threshold for one in answers]) for answers in prompts)
    if any(one.prediction is not None for one in every):
        summary[f"maj@{n}"] = fmean(majority(answers, threshold) for answers in prompts)
    return summary | {
        "score_mean": fmean(fmean(one.score for one in answers) for answers in prompts),
        "length_mean": fmean(one.length for one in every),
        "length_max": max(one.length for one in every),
        "cut_off": fmean(one.was_cut_off for one in every),
        "prompts": len(prompts),
        "responses": len(every),
    }


def mean_of(answers: Answers) -> float:
    return fmean(one.value for one in answers)


def pass_sizes(n: int) -> list[int]:
    return sorted({n, *(2**power for power in range(n.bit_length()))})


def pass_at(k: int, passed: list[bool]) -> float:
    """The share of all choices of k responses that hold one that passed (Chen et al. 2021)."""
    k = min(k, len(passed))  # Some may have been left out.
    return 1 - math.comb(passed.count(False), k) / math.comb(len(passed), k)


def majority(answers: Answers, threshold: float) -> float:
    """Whether the commonest prediction passes. A tie counts as the mean of its sides, and no prediction is no vote."""
    votes = defaultdict(list)
    for one in answers:
        if one.prediction not in (None, "", "[INVALID]"):
            votes[json.dumps(one.prediction, sort_keys=True)].append(one.value >= threshold)
    most = max(map(len, votes.values()), default=0)
    return fmean([fmean(passed) for passed in votes.values() if len(passed) == most] or [0])


def standard_error(values: Sequence[float]) -> float | None:
    return stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None


def paired_difference(first: Sequence[float], second: Sequence[float]) -> dict[str, Any]:
    """The mean of `second` less `first`, with Student's 95% interval."""
    differences = [after - before for before, after in zip(first, second, strict=True)]
    mean = fmean(differences)
    error = standard_error(differences)
    margin = None if error is None else error * _t_quantile(len(differences) - 1)
    interval = None if margin is None else [mean - margin, mean + margin]
    return {"difference": mean, "stderr": error, "interval": interval, "prompts": len(differences)}


def _t_quantile(freedom: int) -> float:
    def excess_in_the_tails(t: Any) -> Any:
        return 0.95 - mpmath.betainc(0.5, freedom / 2, 0, t * t / (freedom + t * t), regularized=True)

    return float(mpmath.findroot(excess_in_the_tails, (1.95, 12.8), solver="bisect", tol=1e-12, verify=False))
