"""The built-in scorers under verl's names, with its signatures and the shapes of its results."""

from typing import Any

from verl_lite.reward import scorers

from . import math_dapo


def default_compute_score(
    data_source: str,
    solution_str: str,
    ground_truth: Any,
    extra_info: Any = None,
    sandbox_fusion_url: str | None = None,
    concurrent_semaphore: Any = None,
    memory_limit_mb: int | None = None,
    **kwargs: Any,
) -> Any:
    if scorers.find_scorer(data_source) is scorers.score_dapo:
        return math_dapo.compute_score(solution_str, ground_truth)
    return scorers.compute_score(data_source, solution_str, ground_truth)


_default_compute_score = default_compute_score
