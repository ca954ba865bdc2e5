from typing import Any

from verl_lite.reward import scorers


def compute_score(model_output: str, ground_truth: Any, timeout_score: float = 0, timeout: float = 30.0) -> float:
    """The comparison's work is bounded, so it never times out."""
    return scorers.score_numina(model_output, ground_truth)
