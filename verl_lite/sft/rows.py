"""Reads the meaning of one row for fine-tuning: a conversation, a prompt with its reply, or a line of a dump."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.data.cells import as_flag, as_list, as_object, pop_cell, read_cell
from verl_lite.data.messages import PLACEHOLDER, pictures_in
from verl_lite.data.records import BadRow, Place, Record, find_key, preview
from verl_lite.data.rows import Row, parse_row, read_prompt
from verl_lite.tools.calls import Message, Schema

JSON_SUFFIXES = {".json", ".jsonl", ".ndjson"}


@dataclass(frozen=True)
class Conversation:
    row: Row
    schemas: list[Schema]
    thinks: bool | None
    was_cut_off: bool  # The last reply ran into a limit, so it has no token that ends it.


@dataclass(frozen=True)
class DumpedTokens:
    prompt: list[int]
    response: list[int]
    mask: list[int]
    prompt_text: str | None


def read_score(record: Record) -> float | None:
    if find_key(record, "score") is None:
        raise BadRow("data.min_score is set, but it has no column 'score'")
    score = read_cell(record, "score")
    try:
        return None if score is None else float(score)
    except (TypeError, ValueError):
        raise BadRow(f"its score {preview(score)} is no number") from None


def read_dumped_tokens(record: Record) -> DumpedTokens | None:
    """None for a row that is no line of a run's dump."""
    cells = {name: read_cell(record, name) for name in ("prompt_ids", "response_ids", "response_mask")}
    if not all(cells.values()):
        return None
    prompt, response, mask = (_whole_numbers(cell, name) for name, cell in cells.items())
    if len(mask) != len(response):
        raise BadRow(f"it has {len(response)} response_ids, but its response_mask has {len(mask)} values")
    for message in as_list(read_cell(record, "messages"), "messages"):
        if PLACEHOLDER in str(as_object(message, "messages").get("content")):
            raise BadRow("it is a dump's line with a picture, and dumps hold no pictures")
    return DumpedTokens(prompt, response, mask, read_cell(record, "input"))


def read_conversation(record: Record, place: Place, config: Config) -> Conversation:
    settings = config.sft
    messages = _pair_as_messages(record, config) if settings.response_key else _given_messages(record, config)
    tools = read_cell(record, settings.tools_key)
    # Parquet gives each call the arguments of all the others, as nulls, and each tool their parameters.
    if JSON_SUFFIXES.isdisjoint(Path(place.file.lower()).suffixes):
        tools = _without_nulls(tools)
        if isinstance(messages, list):
            messages = list(map(_without_null_arguments, messages))

    columns = dict(record)
    pop_cell(columns, settings.messages_key)
    columns[settings.messages_key] = messages
    row = parse_row(columns, config.data.model_copy(update={"prompt_key": settings.messages_key}), place.folder)
    if pictures_in(message for message in row.messages if message["role"] == "assistant"):
        raise BadRow("an assistant's message holds a picture")

    thinks = as_flag(read_cell(record, settings.enable_thinking_key), settings.enable_thinking_key)
    return Conversation(
        row=row,
        schemas=[_as_schema(tool) for tool in as_list(tools, settings.tools_key)],
        thinks=settings.enable_thinking_default if thinks is None else thinks,
        was_cut_off=read_cell(record, "finish_reason") == "length",
    )


def is_trained(message: Message) -> bool:
    """As in OpenAI's format, a `weight` only switches a message on or off."""
    return as_flag(read_cell(message, "weight"), "weight") is not False


def _given_messages(record: Record, config: Config) -> Any:
    column = config.sft.messages_key
    if find_key(record, column) is None:
        raise BadRow(
            f"it has no column {column!r}, only {preview(list(record))}. Set data.messages_key, or "
            "data.prompt_key and data.response_key"
        )
    return read_cell(record, column)


def _pair_as_messages(record: Record, config: Config) -> list[Any]:
    prompt = _nested_cell(record, config.data.prompt_key, config.sft.prompt_dict_keys)
    reply = _nested_cell(record, str(config.sft.response_key), config.sft.response_dict_keys)
    prompt = read_prompt(prompt, config.data.prompt_key)
    if not _first_role(prompt):
        prompt = [{"role": "user", "content": prompt}]
    return [*prompt, *_reply_as_messages(reply)]


def _reply_as_messages(reply: Any) -> list[Any]:
    """TRL's pairs hold whole messages. A model may also be meant to write JSON, so any other list stays text."""
    with suppress(BadRow):
        messages = read_prompt(reply, "reply")
        if _first_role(messages) == "assistant":
            return messages
    return [{"role": "assistant", "content": reply}]


def _first_role(cell: Any) -> str | None:
    starts_with_an_object = isinstance(cell, list) and cell and isinstance(cell[0], dict)
    return read_cell(cell[0], "role") if starts_with_an_object else None


def _nested_cell(record: Record, column: str, inner_keys: list[str] | None) -> Any:
    value: Any = record
    for name in (column, *(inner_keys or ())):
        cells = as_object(value, column)
        value = read_cell(cells, name)
        if value is None:
            raise BadRow(f"it has no {name!r}, only {preview([key for key in cells if key != name])}")
    return value


def _whole_numbers(cell: Any, column: str) -> list[int]:
    numbers = as_list(cell, column)
    if not numbers or not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise BadRow(f"{column!r} must be a list of whole numbers, not {preview(cell)}")
    return numbers


def _as_schema(tool: Any) -> Schema:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise BadRow(f"a tool must be a schema with a name, but this is {preview(tool)}")
    return tool if "function" in tool else {"type": "function", "function": tool}


def _without_null_arguments(message: Any) -> Any:
    if not isinstance(message, dict):
        return message
    return message | {"tool_calls": _without_nulls(message.get("tool_calls"))}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
