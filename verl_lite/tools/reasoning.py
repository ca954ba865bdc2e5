"""Finds where a turn's reasoning ends. Only what follows the reasoning is a call, or a reply to an environment."""

import re

from verl_lite.utils.reasoning_marks import ANALYSIS_CHANNEL, MESSAGES, REASONING

MARKS = REASONING | MESSAGES | {ANALYSIS_CHANNEL: "<|end|>"}
ANY_MARK = re.compile("|".join(map(re.escape, [*MARKS, *REASONING.values()])))
# gpt-oss and Muse divide a turn into messages, each under a header with plain words in it.
HEADERS = re.compile(
    r"<\|start\|>assistant|<\|channel\|>\w{0,20} ?(?:<\|message\|>)?| ?to=\w{1,20}<\|message\|>|<\|end\|>|<\|eom\|>"
)
NEVER = re.compile("(?!)")


def open_mark(before: str) -> str:
    """The mark with which the text before a turn has opened its reasoning, or "" if it has not."""
    before = before.rstrip()
    return next((mark for mark in MARKS if before.endswith(mark)), "")


def skip_reasoning(text: str, start: int, opened: str = "", stop: re.Pattern[str] = NEVER) -> tuple[int, int]:
    """Reads until `stop` matches outside the reasoning. Returns where the last reasoning ended, and where it stopped.

    A mark after `stop` is never looked at, so one inside a call's argument is text.
    """
    if opened:
        start = _end_of(text, start, opened)
    either = re.compile(f"(?P<mark>{ANY_MARK.pattern})|{stop.pattern}")
    while found := either.search(text, start):
        if not found["mark"]:
            return start, found.start()
        start = _end_of(text, found.end(), found["mark"]) if found["mark"] in MARKS else found.end()
    return start, len(text)


def end_of_opening_reasoning(text: str, opened: str, stop: re.Pattern[str]) -> int:
    """The end of the reasoning that opens a turn, or 0. A later mark, as in code, is part of the reply."""
    end, _ = skip_reasoning(text, 0, opened, stop)
    first = ANY_MARK.search(text, 0, end)
    if opened in REASONING:
        return _end_of(text, 0, opened)
    if opened or not first:
        return end
    if first[0] in REASONING:
        return 0 if text[: first.start()].strip() else _end_of(text, first.end(), first[0])
    # Where a turn is divided into messages, several of them may be reasoning.
    return end if first[0] in MARKS else first.end()


def split_reply(text: str, before: str) -> tuple[str, str] | None:
    """The reasoning and the reply, without their marks. A turn that has neither marks nor headers gives None."""
    end, _ = skip_reasoning(text, 0, open_mark(before))
    if not end and not HEADERS.search(text):
        return None
    return without_marks(text[:end]), HEADERS.sub("", text[end:])


def without_marks(reasoning: str) -> str:
    return HEADERS.sub("", ANY_MARK.sub("", reasoning))


def _end_of(text: str, start: int, mark: str) -> int:
    """Reasoning that is never closed lasts to the end of the turn."""
    end = text.find(MARKS[mark], start)
    return len(text) if end < 0 else end + len(MARKS[mark])
