"""Reads the meaning of one row: verl's format, or a flat table."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from verl_lite.config.schema import DataConfig
from verl_lite.data.cells import as_list, as_object, decode_cell, number_as_text, pop_cell, read_cell
from verl_lite.data.picture_sources import is_a_picture_part, sources_in
from verl_lite.data.records import BadRow, Record, find_key, preview
from verl_lite.data.row_media import (
    NO_OTHER_MEDIA,
    find_picture_column,
    has_picture_parts,
    refuse_other_media,
    with_pictures,
    without_pixels,
)

LIST_OF_MESSAGES = re.compile(r"""\s*\[\s*\{.*?["'](role|content)["']\s*:""", re.IGNORECASE | re.DOTALL)
QUOTED_TEXT = re.compile(r"""(["'])(?:\\.|(?!\1).)*+\1?""", re.DOTALL)
WORDS_AFTER_LIST = re.compile(r"\}\s*+\][\s,:]*+[^\s,:{}\[\]]")


@dataclass(frozen=True)
class Row:
    messages: list[Record]
    is_plain_text: bool
    data_source: str
    ground_truth: Any
    extra_info: Record
    truth_was_changed: bool
    columns: Record


def parse_row(record: Record, config: DataConfig, folder: Path | None = None) -> Row:
    """`folder` is that of the row's file, where its pictures may be."""
    rest = dict(record)  # Each column that gets a meaning is taken out of this copy.
    _require_column(record, config.prompt_key, "data.prompt_key")
    prompt = read_prompt(pop_cell(rest, config.prompt_key), config.prompt_key)
    messages = _messages(prompt)
    columns = record
    picture_column = find_picture_column(rest, prompt, config)
    if picture_column or has_picture_parts(messages):
        sources = sources_in(pop_cell(rest, picture_column), picture_column) if picture_column else []
        messages = with_pictures(messages, sources, folder, config)
        columns = without_pixels(record, picture_column, sources, messages, config)
    refuse_other_media(rest, prompt, config)
    source = pop_cell(rest, config.reward_fn_key)
    if isinstance(source, dict | list):
        raise BadRow(f"{config.reward_fn_key!r} must be a name, not {preview(source)}")
    reward_model = as_object(pop_cell(rest, "reward_model"), "reward_model")
    extra_info = as_object(pop_cell(rest, "extra_info"), "extra_info")
    is_flat = not reward_model

    if config.answer_key is not None:
        _require_column(record, config.answer_key, "data.answer_key")
        stored = read_cell(record, config.answer_key, if_empty="")  # The answer may be in the prompt's column too.
        pop_cell(rest, config.answer_key)
    elif is_flat:
        stored = pop_cell(rest, "reward_model.ground_truth", if_empty="")
    else:
        stored = pop_cell(reward_model, "ground_truth", if_empty="")

    if config.ground_truth_as == "stored":
        truth = stored
    elif stored == "":
        truth = None
    else:
        truth = number_as_text(stored)

    return Row(
        messages=messages,
        is_plain_text=isinstance(prompt, str),
        data_source=config.default_data_source if source is None else str(source).strip(),
        ground_truth=truth,
        extra_info=rest | extra_info if is_flat else extra_info,
        truth_was_changed=truth is not stored,
        columns=columns,
    )


def read_prompt(cell: Any, column: str) -> Any:
    """The prompt in a cell. Text that spells a list of messages becomes that list."""
    prompt = number_as_text(cell)
    if not (isinstance(prompt, str) and LIST_OF_MESSAGES.match(prompt)):
        return prompt
    try:
        return decode_cell(prompt, column)
    except BadRow:
        if WORDS_AFTER_LIST.search(QUOTED_TEXT.sub("", prompt)):
            return prompt  # This is a text that only begins with a list.
        raise


def _require_column(record: Record, name: str, config_key: str) -> None:
    if find_key(record, name) is None:
        raise BadRow(f"it has no column {name!r}, only {preview(list(record))}. Set {config_key} to the right one")


def _messages(prompt: Any) -> list[Record]:
    if isinstance(prompt, str):
        messages = [{"role": "user", "content": prompt}]
    elif isinstance(prompt, list):
        messages = [_message(turn) for turn in prompt]
    else:
        messages = [_message(prompt)] if prompt else []
    questions = [message for message in messages if message["role"] == "user"] or messages
    if not any(str(message["content"]).strip() for message in questions):
        raise BadRow("the prompt is empty")
    return messages


def _message(turn: Any) -> Record:
    if not isinstance(turn, dict) or not (find_key(turn, "content") or turn.get("tool_calls")):
        raise BadRow(f"a message needs a role and content, but this is {preview(turn)}")
    rest = dict(turn)
    role = pop_cell(rest, "role")
    content = pop_cell(rest, "content")
    if not isinstance(role, str):
        raise BadRow(f"a message has no role: {preview(turn)}")
    if content is None:
        parts = []
    elif isinstance(content, list):
        parts = content
    else:
        parts = [number_as_text(content)]
    # Parquet gives every message the keys of every other, as nulls, and templates test for keys.
    others = {key: value for key, value in rest.items() if value is not None}
    calls = list(map(_tool_call, as_list(others.pop("tool_calls", None) or None, "tool_calls")))
    if calls:
        others["tool_calls"] = calls
    for key in ("image", "images"):
        if others.get(key):
            raise BadRow(f"a message has the key {key!r}. Put its pictures in typed parts, or in a column")
    # Until `with_pictures` has read them, a message with pictures keeps its list of parts.
    parts = [part if is_a_picture_part(part) else _part_text(part) for part in parts]
    is_text = all(isinstance(part, str) for part in parts)
    return {"role": role.strip().lower(), "content": "".join(parts) if is_text else parts, **others}


def _tool_call(call: Any) -> Record:
    """OpenAI's API writes the arguments as JSON text, and templates read a mapping."""
    if isinstance(call, dict) and "function" in call:
        return call | {"function": _tool_call(call["function"])}
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        raise BadRow(f"a tool call needs a name, but this is {preview(call)}")
    return call | {"arguments": as_object(call.get("arguments") or None, "arguments")}


def _part_text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) and part.get("type", "text") == "text" else part
    if not isinstance(text, str):
        raise BadRow(f"a message holds {preview(part)}, but {NO_OTHER_MEDIA}")
    return text
