"""Finds the tool calls in a turn's text. Each format is a response template, which transformers applies."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from transformers.utils.chat_parsing import parse_response

from verl_lite.tools.calls import UNKNOWN, Schema, ToolCall

OPEN, CLOSE = "<tool_call>", "</tool_call>"
UNREADABLE = ToolCall.read(None)
UNCLOSED = ToolCall(UNKNOWN, error=f"The call does not end with {CLOSE}.")
REASONING_START = "<think>"
BLOCKS = re.compile(r"<think>.*?(?:</think>|\Z)|<tool_call>.*?(?:</tool_call>|\Z)|</think>", re.DOTALL)
LLAMA_CALL = re.compile(r'<\|python_tag\|>|^\s*(?=\{\s*"(?:name|type)"\s*:.*"(?:parameters|arguments)"\s*:)', re.DOTALL)

TEXT = {"content": "text", "content_args": {"strip": False}, "repeats": True}
JSON = {"content": "json", "content_args": {"allow_non_json": True}, "repeats": True}
NAMED = {"transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}}


def _tagged_call(name: str, argument: str) -> dict[str, Any]:
    body = {"content": "xml-inline", "content_args": {"tag_pattern": argument}, "repeats": True}
    return {"open_pattern": OPEN + name, "close": CLOSE} | body | NAMED


FIELDS: dict[str, dict[str, Any]] = {
    "hermes": {"content": TEXT, "tool_calls": {"open": OPEN, "close": CLOSE} | JSON},
    "qwen3_coder": {
        "content": TEXT,
        "tool_calls": _tagged_call(
            r"\s*<function=(?P<name>[^<>\s]+)>", r"<parameter=(?P<key>[^<>\s]+)>\n?(?P<value>.*?)\n?</parameter>"
        ),
    },
    "glm": {
        "content": TEXT,
        "tool_calls": _tagged_call(
            r"\s*(?P<name>[\w.-]+)(?=\s*<)",
            r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>",
        ),
    },
    "gpt-oss": {
        "content": {"open_pattern": r"<\|channel\|>\w+<\|message\|>", "close": "<|end|>"} | TEXT,
        "tool_calls": {
            "open_pattern": r"to=(?:functions\.)?(?P<name>[\w.-]+).{0,80}?<\|message\|>",
            "close": "<|call|>",
        }
        | JSON
        | NAMED,
    },
}


@dataclass(frozen=True)
class ParsedTurn:
    """`content` is the turn without its calls."""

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

    def parse(self, text: str, schemas: list[Schema]) -> ParsedTurn:
        before, answer, after = self.split_reasoning(text)
        try:
            content, calls = self._parse(answer, schemas)
        except (ValueError, KeyError, RecursionError):
            content, calls = answer, [UNREADABLE]
        return ParsedTurn((before + content + after).rstrip(), calls)

    def split_reasoning(self, text: str) -> tuple[str, str, str]:
        """The reasoning, the answer, and any reasoning after a call. Only calls in the answer are meant to be made."""
        opened = REASONING_START * self.opening.rstrip().endswith(REASONING_START)
        start, end, has_called = 0, len(text), False
        for block in BLOCKS.finditer(opened + text):
            if block[0].startswith(OPEN):
                has_called = True
            elif has_called:
                end = block.start() - len(opened)
                break
            else:
                start = block.end() - len(opened)
        return text[:start], text[start:end], text[end:]

    def _parse(self, text: str, schemas: list[Schema]) -> tuple[str, list[ToolCall]]:
        if self.format == "llama3_json":
            return _parse_llama(text)
        if self.format == "tokenizer":
            opening = self.opening.rstrip().removesuffix(REASONING_START)
            message = parse_response(text, self.response_template, prefix=opening, tools=schemas)
            return message.get("content", ""), list(map(ToolCall.read, message.get("tool_calls", ())))
        template = {"start_anchor": "unused", "fields": FIELDS[self.format]}
        message = parse_response(text, template, prefix="", tools=schemas)
        content, calls = "".join(message.get("content", ())), list(map(_read, message.get("tool_calls", ())))
        if self.format != "gpt-oss":
            if calls and text.rfind(OPEN) > text.rfind(CLOSE) and OPEN not in content:
                calls[-1] = UNCLOSED
            if OPEN in content or (OPEN in text and not calls):
                calls.append(UNREADABLE)
        return content, calls


def _parse_llama(text: str) -> tuple[str, list[ToolCall]]:
    """A call has no markup of its own. It is a JSON object that starts the turn."""
    if not (start := LLAMA_CALL.search(text)):
        return text, []
    calls, rest = list[ToolCall](), text[start.end() :].strip()
    while not calls or rest.startswith("{"):
        value, end = json.JSONDecoder().raw_decode(rest)
        calls.append(_read(value))
        rest = rest[end:].lstrip("; \n")
    return text[: start.start()], calls


def _read(value: Any) -> ToolCall:
    """Some models write the arguments as OpenAI's API does, as JSON inside a string."""
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if isinstance(value, dict) and isinstance(value.get("arguments"), str):
        with suppress(ValueError):
            value = value | {"arguments": json.loads(value["arguments"])}
    return ToolCall.read(value)
