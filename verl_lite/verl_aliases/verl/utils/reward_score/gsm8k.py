import re
from typing import Any

from verl_lite.reward import extraction, scorers
from verl_lite.reward.answers.comparison import same_answer

NUMBER = r"-?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """The number after `####` if it is the whole answer, or with `flexible` the last number. It has no commas."""
    reply = extraction.reply_in(solution_str)
    if _is_strict(method):
        answer = extraction.after_hashes(reply) or ""
        first = re.findall(NUMBER, answer.replace("\\$", "").replace("$", ""))[:1]
        numbers = [number for number in first if scorers.score_gsm8k(solution_str, number)]
    else:
        numbers = re.findall(NUMBER, reply)
    return numbers[-1].replace(",", "") if numbers else None


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    if not _is_strict(method):
        answer = extract_solution(solution_str, method)
        return 0 if answer is None else score if same_answer(answer, str(ground_truth)) else format_score
    if extraction.after_hashes(extraction.reply_in(solution_str)) is None:
        return 0
    return score if scorers.score_gsm8k(solution_str, ground_truth) else format_score


def _is_strict(method: str) -> bool:
    if method not in ("strict", "flexible"):
        raise ValueError(f"method must be 'strict' or 'flexible', not {method!r}")
    return method == "strict"
