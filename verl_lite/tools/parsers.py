"""Finds the tool calls in a turn's text."""

import re
from dataclasses import dataclass
from typing import Any

from verl_lite import registry
from verl_lite.reward.results import plain
from verl_lite.tools.calls import UNKNOWN, Schema, ToolCall
from verl_lite.tools.formats import FORMATS, Format
from verl_lite.tools.reasoning import HEADERS, end_of_opening_reasoning, open_mark, skip_reasoning, without_marks
from verl_lite.tools.response_template import apply_response_template
from verl_lite.tools.schemas import parameters_of
from verl_lite.tools.syntax import Cursor

USUAL_OPENING = re.compile("<tool_call>")


@dataclass(frozen=True)
class ParsedTurn:
    """`content` is the turn without the calls that could be read."""

    content: str
    calls: list[ToolCall]


@dataclass(frozen=True)
class Parser:
    """`opening` is what the chat template writes to start the model's turn, which may open its reasoning.

    The format `tokenizer` is the `response_template` that a model can bring along.
    """

    format: str
    opening: str = ""
    response_template: dict[str, Any] | None = None

    @property
    def is_ours(self) -> bool:
        """Our own formats are read in linear time. Any other parser runs in a supervised process."""
        return self.format in FORMATS

    def split_off_reasoning(self, text: str, before: str) -> tuple[str | None, str]:
        """The turn's reasoning, or None if it has none, and the rest. A mark inside a call's argument is text."""
        opening = FORMATS[self.format].opening if self.is_ours else USUAL_OPENING
        end = end_of_opening_reasoning(text, open_mark(before), opening)
        return without_marks(text[:end]) if end else None, text[end:]

    def parse(self, text: str, schemas: list[Schema], before: str | None = None) -> ParsedTurn:
        """`before` is the text that precedes the turn, where that may differ from `opening`."""
        opened = open_mark(self.opening if before is None else before)
        if self.is_ours:
            return _read_calls(text, opened, FORMATS[self.format], schemas)
        start, _ = skip_reasoning(text, 0, opened, USUAL_OPENING)
        if self.format != "tokenizer":
            return ParsedTurn(text, _call_the_users(self.format, text[start:]))
        assert self.response_template is not None
        try:
            content, calls = apply_response_template(self.response_template, text[start:], self.opening, schemas)
        except (ValueError, KeyError, RecursionError):
            return ParsedTurn(text, [ToolCall.read(None)])
        return ParsedTurn((text[:start] + content).rstrip(), calls)


def _read_calls(text: str, opened: str, format: Format, schemas: list[Schema]) -> ParsedTurn:
    """Reading ends at a broken call. Beyond it, nobody can tell a call from the text of an argument."""
    tools = {schema["function"]["name"]: parameters_of(schema) for schema in schemas}
    cursor = Cursor(text)
    calls: list[ToolCall] = []
    content = []
    content_start = 0
    while True:
        _, start = skip_reasoning(text, cursor.position, opened, format.opening)
        if start == len(text):
            break
        opened = ""
        cursor.position = start
        try:
            found = format.read(cursor, tools)
        except (ValueError, OverflowError, RecursionError) as error:
            reason = error if isinstance(error, ValueError) else "a value is too large or nested too deep"
            calls.append(ToolCall(UNKNOWN, error=f"The call could not be read: {reason}."))
            break
        if found:
            calls += found
            content.append(text[content_start:start])
            content_start = cursor.position
        else:
            cursor.position = start + 1
    content.append(text[content_start:])
    return ParsedTurn(HEADERS.sub("", "".join(content)).rstrip(), calls)


def _call_the_users(name: str, text: str) -> list[ToolCall]:
    found = registry.tool_parsers[name](text)
    if not isinstance(found, list | tuple | None):
        raise TypeError(f"A parser must return a list of calls, not a {type(found).__name__}")
    return [ToolCall.read(plain(call)) for call in found or ()]
