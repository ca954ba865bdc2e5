"""Finds the final answer in a response. Each function takes time in proportion to the response's length."""

import re
from collections import deque

from verl_lite.reward.answers.comparison import MAX_CHARACTERS
from verl_lite.reward.answers.money import with_dollar_escaped
from verl_lite.reward.answers.words import CHANGES_THE_VALUE
from verl_lite.reward.reasoning import after_reasoning

BOX = re.compile(r"\\(?:boxed|fbox)(?![a-zA-Z])\s*")
# What may stand between a marker and its answer: space, Markdown's bold and quote, and the opening of a formula.
OPENING = r"(?:[\s*$]|\\[\[(]|(?<=\n)>|>(?= \*\*))*+"
# Check marks and most emoji only decorate. Crosses, a thumb down and "no entry" take an answer back, so they stay.
DECORATION = re.compile(
    r"(?![\U0001f44e\U0001f6ab])[\u2611\u2705\u2713\u2714\u2728\u2b50\u220e\ufe0f\U0001f300-\U0001faff]"
    r"|\\(?:checkmark|blacksquare)(?![a-zA-Z])"
)
NUMBERED = r"\d+[.)]\** +\**[A-Za-z]"
# A marker may also open a check of the answer, or a numbered list of steps.
ABOUT_IT = "".join(f"(?<!{word} the )" for word in ("of", "verify", "check", "confirm", "explain", "checking"))
ANSWER_MARKER = re.compile(
    rf"{ABOUT_IT}answer[ *}}]*+[:\uff1a](?: *\}})?(?={OPENING}\S)(?![ *]*+\n{OPENING}{NUMBERED})", re.IGNORECASE
)
# Markdown's headings start the same way, so a number must follow, and not one that numbers a title.
HASH_MARKER = re.compile(
    rf"####(?={OPENING}(?:[-+\u2212.€£$ {{]|\\(?:\$|[a-z]+\{{)){{0,6}}\d)(?!{OPENING}{NUMBERED}[^\d\n.!#]*+\n\s*+\S)"
)
REMARK = re.compile(
    r"(?<!\.)(?:\.[*$]*\s+(?=\w)|![*$]*\s+(?=[A-Z\d]))|,? \((?=[a-zA-Z]{3})(?!\w+\()|, (?=[a-z]{2})|<[|/]| ?####"
)
DENIAL = re.compile(r"\b(?:not|no|cannot|never|wrong|incorrect|maybe)\b|n't\b", re.IGNORECASE)
RETRACTION = re.compile(r"^(?:or|and|not?)\b|^\\|\b(?:wrong|incorrect)\b", re.IGNORECASE)
LEAD_IN = re.compile(
    r"an? (?=\d)|[A-Za-z]{2,}\b\D*?(?:\b(?:is|are|be|equals|get|about|approximately):? |: | (?=\$|\\\())(?=\W*\d|\W*\\)"
)


def reply_in(response: str) -> str:
    """The part of a response in which a mathematical answer is looked for."""
    return DECORATION.sub(" ", after_reasoning(response))


def last_box(text: str) -> str | None:
    r"""The content of the last `\boxed{}`, or None if there is none or it is never closed."""
    box = _last(BOX, text)
    if box is None:
        return None
    rest = text[box.end() :]
    if not rest.startswith("{"):
        return re.split(r"[$\n]", rest, maxsplit=1)[0]
    depth = 0
    for brace in re.finditer(r"\\.|[{}]", rest):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return with_dollar_escaped(rest[1 : brace.start()])
    return None


def after_hashes(text: str) -> str | None:
    """The line after the last `####` that a number follows."""
    marker = _last(HASH_MARKER, text)
    return marker and _without_remark(_line(text[marker.end() :])).rstrip("!")


def final_answer(text: str) -> str | None:
    r"""The last `Answer:` line or the last `\boxed{}`, whichever comes later."""
    marker = _last(ANSWER_MARKER, text)
    if marker is None:
        return last_box(text)
    rest = text[marker.end() :]
    return last_box(rest) or _without_prose(_line(rest))


def stated_answer(text: str) -> str:
    """The marked answer, or else what follows the last "answer is", or else the end of the last sentence."""
    answer = final_answer(text)
    if answer:
        return answer
    marker = _last(re.compile(r"answers? (?:is|are)\b:?", re.IGNORECASE), text)
    if marker:
        return _without_prose(_line(text[marker.end() :]))
    sentence = re.split(r"\n|\. ", text.rstrip("\n $]\\"))[-1].removeprefix("> ")
    *lead_in, statement = re.split(r"\b(?:is|are|be|get)\b:?|: ", sentence)
    words = re.match(r"\s*+(?:[A-Za-z]{2,},? )++(?=.*[=<>])", statement)
    if words:  # "So x = 2" states "x = 2".
        lead_in = [*lead_in, words[0]]
        statement = statement[words.end() :]
    return "" if DENIAL.search(" ".join(lead_in)) else statement.strip()


def last_tagged(text: str) -> str | None:
    """The content of the last `<answer></answer>`."""
    _, opened, content = text.rpartition("</answer>")[0].rpartition("<answer>")
    return content.partition("</answer>")[0].strip() if opened else None


def _last(pattern: re.Pattern[str], text: str) -> re.Match[str] | None:
    return next(iter(deque(pattern.finditer(text), maxlen=1)), None)


def _line(text: str) -> str:
    first, newline, rest = text.partition("\n")
    text = with_dollar_escaped(first) + newline + rest
    return re.sub(f"^{OPENING}", "", text).partition("\n")[0].strip().rstrip("*$ ")


def _without_prose(line: str) -> str:
    """`The sum is $34$. I hope that helps.` -> `$34$`"""
    lead_in = LEAD_IN.match(line[:MAX_CHARACTERS])
    if lead_in and not (DENIAL.search(lead_in[0]) or CHANGES_THE_VALUE.search(" ".join(lead_in[0].split()[-2:]))):
        line = line[lead_in.end() :]
    return _without_remark(line).removesuffix(".").rstrip("*$ ").lstrip("*$ ")


def _without_remark(line: str) -> str:
    """A remark after the answer is left out, unless it takes the answer back or brings another number."""
    start = REMARK.search(line[:MAX_CHARACTERS])
    if start is None:
        return line
    answer = line[: start.start()]
    remark = line[start.end() :]
    new_numbers = set(re.findall(r"\d+", remark)) - set(re.findall(r"\d+", answer))
    if new_numbers or not re.search(r"\d", answer) or RETRACTION.search(remark):
        return line
    return answer
