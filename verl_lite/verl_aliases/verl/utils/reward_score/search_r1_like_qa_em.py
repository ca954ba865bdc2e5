from typing import Any

from verl_lite.reward import extraction, scorers
from verl_lite.reward.reasoning import after_reasoning


def normalize_answer(s: str) -> str:
    return scorers.plain_phrase(s)


def em_check(prediction: str, golden_answers: Any) -> int:
    return int(normalize_answer(prediction) in scorers.accepted_phrases(golden_answers))


def subem_check(prediction: str, golden_answers: Any) -> int:
    return int(any(phrase in normalize_answer(prediction) for phrase in scorers.accepted_phrases(golden_answers)))


def extract_solution(solution_str: str) -> str | None:
    return extraction.last_tagged(after_reasoning(solution_str))


def compute_score(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    if extract_solution(solution_str) is None:
        return 0
    share = scorers.score_search(solution_str, ground_truth)
    return score * share if share else format_score


def compute_score_subem(
    solution_str: str, ground_truth: Any, method: str = "strict", format_score: float = 0.0, score: float = 1.0
) -> float:
    answer = extract_solution(solution_str)
    return 0 if answer is None else score if subem_check(answer, ground_truth) else format_score
