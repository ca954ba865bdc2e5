"""The built-in scorers, chosen by a row's data source."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

NUMBER = r"-?(?:\d[\d,]*(?:\.\d+)?|\.\d+)"
MATH_SOURCES = ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500")
DAPO_SOURCES = ("math_dapo", "math", "math_dapo_reasoning")
KNOWN_SOURCES = ", ".join(["openai/gsm8k", *MATH_SOURCES, *DAPO_SOURCES, "aime*"])


def score_gsm8k(response: str, truth: str) -> float:
    """1 if the last `#### N` is the right number, else 0."""
    expected = _last_marked_number(f"#### {truth}")
    if expected is None:
        raise ValueError(f"the ground truth of openai/gsm8k must be a number, not {truth!r}")
    return float(_last_marked_number(response) == expected)


def score_math(response: str, truth: str) -> float:
    r"""1 if the last `\boxed{}` is equivalent to the truth, else 0."""
    return float(_equivalent(_last_boxed(response), truth))


def score_dapo(response: str, truth: str) -> dict[str, Any]:
    r"""1 if the last `Answer:` line, or without one the last `\boxed{}`, is equivalent to the truth, else -1."""
    lines = re.findall(r"(?i)answer[ *]*:[\s*]*([^\n]+)", response)
    answer = _last_boxed(lines[-1]) or lines[-1].strip().rstrip("*. ") if lines else ""
    if not answer.strip("$\\[ "):  # No such line, or it only opens a displayed formula.
        answer = _last_boxed(response)
    right = _equivalent(answer, truth)
    return {"score": 1.0 if right else -1.0, "acc": float(right), "pred": answer}


NEED_MATH_VERIFY = (score_math, score_dapo)


def find_scorer(data_source: str) -> Callable[[str, str], Any] | None:
    if data_source == "openai/gsm8k":
        return score_gsm8k
    if data_source in MATH_SOURCES:
        return score_math
    if data_source in DAPO_SOURCES or data_source.startswith("aime"):
        return score_dapo
    return None


def compute_score(data_source: str, solution_str: str, ground_truth: Any) -> Any:
    """The reward function of a run that sets none."""
    scorer = find_scorer(data_source)
    if scorer is None:
        raise ValueError(f"no built-in scorer for the data source {data_source!r}")
    if ground_truth is None:
        raise ValueError("the row has no ground truth")
    return scorer(solution_str, str(ground_truth))


def _last_marked_number(text: str) -> Decimal | None:
    numbers = re.findall(rf"####\s*({NUMBER})", text.replace("$", ""))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def _last_boxed(text: str) -> str:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if found else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()]
    return ""


def _equivalent(answer: str, truth: str) -> bool:
    answer, truth = answer.strip("$ "), (_last_boxed(truth) or truth).strip("$ ")
    if not answer or answer == truth:
        return bool(answer)
    from math_verify import parse, verify

    return bool(verify(parse(f"\\boxed{{{truth}}}"), parse(f"\\boxed{{{answer}}}")))
