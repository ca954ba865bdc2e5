import re
from typing import Any

from verl_lite.reward import extraction, scorers
from verl_lite.reward.answers.tokens import join_thousands

from .math_reward import bare_spelling, last_boxed_only_string, remove_boxed  # noqa: F401

NO_ANSWER = "[INVALID]"


def compute_score(
    solution_str: str, ground_truth: Any, strict_box_verify: bool = False, pause_tokens_index: list[int] | None = None
) -> dict[str, Any]:
    right, answer = verify(solution_str, ground_truth, strict_box_verify, pause_tokens_index)
    return {"score": 1.0 if right else -1.0, "acc": right, "pred": answer}


def verify(
    solution_str: str, answer: Any, strict_box_verify: bool = False, pause_tokens_index: list[int] | None = None
) -> tuple[bool, str | None]:
    if not strict_box_verify:
        return _judge(extraction.final_answer(extraction.reply_in(solution_str)), answer)
    score, boxed = is_correct_strict_box(solution_str, answer, pause_tokens_index)
    return score > 0, boxed


def is_correct_minerva(
    solution_str: str, gt: Any, gt_need_extract: bool = False, answer_pattern: str = r"(?i)answer\s*:\s*(.+)"
) -> tuple[bool, str]:
    """A boxed ground truth is recognised with or without `gt_need_extract`."""
    lines = re.findall(answer_pattern, extraction.reply_in(solution_str))
    return _judge(extraction.final_answer(f"Answer: {lines[-1]}") if lines else None, gt)


def is_correct_strict_box(pred: str, gt: Any, pause_tokens_index: list[int] | None = None) -> tuple[int, str | None]:
    start = max(pause_tokens_index[-1] - 100, 0) if pause_tokens_index else 0
    boxed = extraction.last_box(extraction.reply_in(pred[start:]))
    return 1 if scorers.is_right(boxed, gt) else -1, boxed


def normalize_final_answer(final_answer: str) -> str:
    return bare_spelling(join_thousands(extraction.last_box(final_answer) or final_answer).rpartition("=")[2])


def _judge(answer: str | None, truth: Any) -> tuple[bool, str]:
    return scorers.is_right(answer, truth), NO_ANSWER if answer is None else normalize_final_answer(answer)
