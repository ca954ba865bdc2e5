"""Reads calls with the `response_template` that a tokenizer brings along, which transformers applies."""

import re
from typing import Any

import regex

from verl_lite.tools.calls import Schema, ToolCall
from verl_lite.tools.reasoning import open_mark

# The plain text at each end of an argument's pattern, such as `<parameter=` and `</parameter>`.
OPENING_TAG = re.compile(r"<[\w:= \"]{2,}")
CLOSING_TAG = re.compile(r"</[\w:]+>$")


def apply_response_template(
    template: dict[str, Any], text: str, opening: str, schemas: list[Schema]
) -> tuple[str, list[ToolCall]]:
    """The content and the calls of text that follows any reasoning. Broken text raises `ValueError`.

    Where arguments stand between tags, transformers passes over whatever its patterns do not match. So the tags are
    counted here, and each must be accounted for.
    """
    from transformers.utils.chat_parsing import ResponseParser  # It takes seconds, and few runs need it.

    field = template["fields"].get("tool_calls", {})
    tagged_arguments = _count_arguments(text, field.get("content_args", {}).get("tag_pattern", ""))
    if mark := open_mark(opening):
        opening = opening.rstrip().removesuffix(mark)
    reader = ResponseParser(template, prefix=opening, tools=schemas)
    reader.feed(text)
    message, last_events = reader.finalize()
    calls = [ToolCall.read(call) for call in message.get("tool_calls", ())]
    if tagged_arguments is not None:
        is_left_open = any(event["type"] == "region_close" and event["field"] == "tool_calls" for event in last_events)
        if is_left_open and isinstance(field.get("close"), str):
            raise ValueError("the last call is not closed")
        if "open_pattern" in field and len(regex.findall(field["open_pattern"], text, regex.DOTALL)) > len(calls):
            raise ValueError("one call runs into the next")
        if tagged_arguments != sum(len(call.arguments) for call in calls):
            raise ValueError("an argument belongs to no call")
    return message.get("content", ""), calls


def _count_arguments(text: str, tag_pattern: str) -> int | None:
    """Each argument must end before the next begins, which also keeps transformers' search for their ends linear."""
    opening = OPENING_TAG.match(tag_pattern)
    if not opening:
        return None
    pieces = text.split(opening[0])[1:]
    argument = regex.compile(tag_pattern, regex.DOTALL)
    if not all(argument.match(opening[0] + piece) for piece in pieces):
        raise ValueError("an argument is not closed")
    closing = CLOSING_TAG.search(tag_pattern)
    if closing and text.count(closing[0]) != len(pieces):
        raise ValueError("an argument is not opened")
    return len(pieces)
