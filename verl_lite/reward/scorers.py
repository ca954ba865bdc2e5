"""The built-in scorers, chosen by a row's data source."""

import ast
import json
import re
import string
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from verl_lite.reward import extraction
from verl_lite.reward.answers.comparison import is_number, same_answer
from verl_lite.reward.answers.money import with_dollar_escaped
from verl_lite.reward.extraction import reply_in
from verl_lite.reward.reasoning import after_reasoning

GEOMETRY3K = "hiyouga/geometry3k"
MAX_ANSWER_TAGS = 10
TYPOGRAPHY = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


def score_gsm8k(response: str, truth: Any) -> float:
    """1 if what follows the last `####` is the right number, else 0."""
    expected = extraction.after_hashes(f"#### {truth}")
    if expected is not None:
        expected = _with_unit_marked(expected)
    if expected is None or not is_number(expected):
        raise ValueError(f"the ground truth of openai/gsm8k must be a number, not {truth!r}")
    return float(same_answer(_with_unit_marked(extraction.after_hashes(reply_in(response)) or ""), expected))


def score_math(response: str, truth: Any) -> float:
    r"""1 if the last `\boxed{}` is right, else 0."""
    return float(is_right(extraction.last_box(reply_in(response)), truth))


def score_dapo(response: str, truth: Any) -> dict[str, Any]:
    r"""1 if the last `Answer:` line or `\boxed{}` is right, else -1."""
    answer = extraction.final_answer(reply_in(response)) or ""
    right = is_right(answer, truth)
    return {"score": 1.0 if right else -1.0, "acc": float(right), "pred": answer}


def score_numina(response: str, truth: Any) -> float:
    """1 if the marked answer, or without one the closing statement, is right, else 0."""
    return float(is_right(extraction.stated_answer(reply_in(response)), truth))


def score_geometry3k(response: str, truth: Any) -> dict[str, float]:
    r"""0.9 if the last `\boxed{}` is right, and 0.1 more for reasoning in `<think>` tags that a box follows."""
    answer = extraction.last_box(reply_in(response))
    right = is_right(answer, truth)
    has_the_form = response.lstrip().startswith("<think>") and "</think>" in response and answer is not None
    return {"score": 0.9 * right + 0.1 * has_the_form, "acc": float(right)}


def score_search(response: str, truth: Any) -> float:
    """1 if the last `<answer>` is one of the accepted phrases, else 0. A response full of such tags gets a quarter."""
    phrases = accepted_phrases(truth)
    answer = plain_phrase(extraction.last_tagged(after_reasoning(response)) or "")
    if not answer or answer not in phrases:
        return 0.0
    return 0.25 if max(response.count("<answer>"), response.count("</answer>")) > MAX_ANSWER_TAGS else 1.0


SCORERS: dict[str, Callable[[str, Any], Any]] = {
    "openai/gsm8k": score_gsm8k,
    **dict.fromkeys(["lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"], score_math),
    **dict.fromkeys(["math_dapo", "math", "math_dapo_reasoning", "aime*"], score_dapo),
    GEOMETRY3K: score_geometry3k,
    "numina_*": score_numina,
    "searchR1_*": score_search,
}
KNOWN_SOURCES = ", ".join(SCORERS)


def find_scorer(data_source: str) -> Callable[[str, Any], Any] | None:
    return next((scorer for pattern, scorer in SCORERS.items() if fnmatchcase(data_source, pattern)), None)


def compute_score(data_source: str, solution_str: str, ground_truth: Any) -> Any:
    """The reward function of a run that sets none."""
    scorer = find_scorer(data_source)
    if scorer is None:
        raise NotImplementedError(f"no built-in scorer for the data source {data_source!r}, only for {KNOWN_SOURCES}")
    if ground_truth is None:
        raise ValueError("the row has no ground truth")
    return scorer(solution_str, ground_truth)


def is_right(answer: str | None, truth: Any) -> bool:
    """The ground truth may be the answer alone, or a solution that boxes it."""
    expected = extraction.last_box(str(truth)) or with_dollar_escaped(str(truth))
    return same_answer((answer or "").strip(), expected.strip())


def accepted_phrases(truth: Any) -> list[str]:
    """From `{"target": [...]}`, which a CSV holds as text, or from a list or one phrase."""
    if isinstance(truth, str) and re.match(r'\{\s*"target"|\[\s*"', truth):
        truth = json.loads(truth)
    elif isinstance(truth, str) and re.match(r"\{'target'|\['.*'\]$", truth):  # pandas writes Python's literals.
        truth = ast.literal_eval(truth)
    if isinstance(truth, Mapping):
        if "target" not in truth:
            raise ValueError(f"the ground truth has no 'target' key: {truth!r}")
        truth = truth["target"]
    return [plain_phrase(str(phrase)) for phrase in (truth if isinstance(truth, list | tuple) else [truth])]


def plain_phrase(text: str) -> str:
    """Lower case, with no articles, and with no punctuation except a number's own, so that 3.5 is not 35."""
    pieces = re.split(r"((?<=\d)[./:-](?=\d)|(?<!\S)[-.](?=\d))", text.lower().translate(TYPOGRAPHY))
    pieces[::2] = [piece.translate(str.maketrans("", "", string.punctuation)) for piece in pieces[::2]]
    words = "".join(pieces).split()
    return " ".join([word for word in words if word not in ("a", "an", "the")] or words or text.split())


def _with_unit_marked(answer: str) -> str:
    """A word problem has no variables, so the letters in `18g`, `18 TVs` and `18-year-olds` are units."""
    unit = re.search(r"(?<=\d)[ -]([A-Za-z][A-Za-z' -]+)\.?$", answer)
    if unit:
        words = re.sub(r"\b(\w)['-]", r"\1", unit[1])
        return f"{answer[: unit.start()]}\\text{{{words}}}"
    return re.sub(r"(?<=\d)(?=[mgshlL]\b)", " ", answer)
