from typing import Any

from .math_reward import compute_score


def compute_score_batched(data_sources: Any, solution_strs: Any, ground_truths: Any, extra_infos: Any) -> list[float]:
    return list(map(compute_score, solution_strs, ground_truths))
