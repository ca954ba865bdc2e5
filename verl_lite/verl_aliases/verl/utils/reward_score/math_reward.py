import re
from typing import Any

from verl_lite.reward import extraction, scorers
from verl_lite.reward.answers.tokens import tokenize


def compute_score(solution_str: str, ground_truth: Any) -> float:
    return scorers.score_math(solution_str, ground_truth)


def is_equiv(str1: str | None, str2: str | None, verbose: bool = False) -> bool:
    if str1 is None or str2 is None:
        return str1 is str2
    return scorers.is_right(str(str1), str2)


def last_boxed_only_string(string: str) -> str | None:
    content = extraction.last_box(string)
    return None if content is None else f"\\boxed{{{content}}}"


def remove_boxed(s: str) -> str:
    if (content := extraction.last_box(s)) is None:
        raise ValueError(f"{s!r} is not a \\boxed{{}}")
    return content


def strip_string(string: str) -> str:
    text = bare_spelling(re.sub(r"\\text\{ .*|\\%", "", string))
    text = re.sub(r"(?<!\d)\.(?=\d)", "0.", re.sub(r"^\w=(?=[^=]*$)", "", text))
    return "\\frac{1}{2}" if text == "0.5" else re.sub(r"^(-?\d+)/(\d+)$", r"\\frac{\1}{\2}", text)


def bare_spelling(answer: str) -> str:
    """With no spaces, typesetting or unit, and with braces around each argument."""
    tokens = [token for token in tokenize(answer) if token.text != "°"]
    while tokens and tokens[-1].is_word and not tokens[0].is_word:
        tokens.pop()
    text = "".join(token.text for token in tokens)
    return re.sub(r"(\\frac\{\w\})(\w)", r"\1{\2}", re.sub(r"(\\frac|\\sqrt)(\w)", r"\1{\2}", text))
