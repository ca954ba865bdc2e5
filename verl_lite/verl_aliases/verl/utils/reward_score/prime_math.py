from typing import Any

from verl_lite.reward import extraction, scorers


def compute_score(model_output: str, ground_truth: Any) -> tuple[bool, bool, str]:
    """Whether it is right, whether it is right or at least in PRIME's format, and the answer that was read."""
    answer = extraction.stated_answer(extraction.reply_in(model_output))
    right = scorers.is_right(answer, ground_truth)
    return right, right or all(part in model_output for part in ("Step 2:", "\\box")), answer


def grade_answer(given_answer: str | None, ground_truth: Any) -> bool:
    return scorers.is_right(given_answer, ground_truth)
