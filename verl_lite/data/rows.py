"""Reads the meaning of one row: verl's format, or a flat table."""

import ast
import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from verl_lite.config.schema import DataConfig
from verl_lite.data.records import TOO_DEEP, BadRow, Record, check_nesting, find_key, plain_name, preview

MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
TEXT_ONLY = "only text prompts are supported"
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


def parse_row(record: Record, config: DataConfig) -> Row:
    rest = dict(record)
    _require_column(record, config.prompt_key, "data.prompt_key")
    prompt = _number_as_text(_pop(rest, config.prompt_key))
    if isinstance(prompt, str) and LIST_OF_MESSAGES.match(prompt):
        try:
            prompt = _decode(prompt, config.prompt_key)
        except BadRow:
            if not WORDS_AFTER_LIST.search(QUOTED_TEXT.sub("", prompt)):
                raise
    for name in (name for name in rest if plain_name(name) in MEDIA_COLUMNS and rest[name] and rest[name] != "[]"):
        # Text in such a column stands for media only where the prompt has verl's placeholder for it.
        if isinstance(rest[name], bytes | dict | list) or re.search("<(image|video|audio)>", str(prompt)):
            raise BadRow(f"its column {name!r} is filled, but {TEXT_ONLY}")
    source = _pop(rest, config.reward_fn_key)
    if isinstance(source, dict | list):
        raise BadRow(f"{config.reward_fn_key!r} must be a name, not {preview(source)}")
    reward_model = _object(_pop(rest, "reward_model"), "reward_model")
    extra_info = _object(_pop(rest, "extra_info"), "extra_info")
    is_flat = not reward_model
    if config.answer_key is not None:
        _require_column(record, config.answer_key, "data.answer_key")
        stored = _pop(dict(record), config.answer_key, if_empty="")  # It may be the prompt's column too.
        _pop(rest, config.answer_key)
    else:
        holder, name = (rest, "reward_model.ground_truth") if is_flat else (reward_model, "ground_truth")
        stored = _pop(holder, name, if_empty="")
    truth = stored if config.ground_truth_as == "stored" else _number_as_text(None if stored == "" else stored)
    return Row(
        messages=_messages(prompt),
        is_plain_text=isinstance(prompt, str),
        data_source=config.default_data_source if source is None else str(source).strip(),
        ground_truth=truth,
        extra_info=rest | extra_info if is_flat else extra_info,
        truth_was_changed=truth is not stored,
        columns=record,
    )


def _require_column(record: Record, name: str, config_key: str) -> None:
    if find_key(record, name) is None:
        raise BadRow(f"it has no column {name!r}, only {preview(list(record))}. Set {config_key} to the right one")


def _pop(record: Record, name: str, if_empty: str | None = None) -> Any:
    """A missing value is null, pandas' NaN, or a spreadsheet's empty cell."""
    value = record.pop(find_key(record, name) or name, None)
    if isinstance(value, float) and math.isnan(value):
        return None
    return if_empty if value == "" else value


def _number_as_text(value: Any) -> Any:
    """18, 18.0 and "18" are one answer, stored by different programs."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value) if isinstance(value, int | float | Decimal) and not isinstance(value, bool) else value


def _decode(text: str, column: str) -> Any:
    """A cell that holds JSON, or the Python literal that pandas writes in its place."""
    try:
        try:
            value = json.loads(text)
        except json.JSONDecodeError:
            # numpy prints a line break between an array's items and no comma. Those inside strings are escaped.
            literal = text.strip().replace("}\n {", "}, {")
            value = ast.literal_eval(f"({literal})")  # Without parentheses, words after a # would pass as a comment.
    except (RecursionError, MemoryError):
        raise BadRow(TOO_DEEP) from None
    except (ValueError, SyntaxError, TypeError):
        raise BadRow(f"{column!r} is not valid JSON: {preview(text)}") from None
    check_nesting(value)
    return value


def _object(value: Any, column: str) -> Record:
    if isinstance(value, str):
        value = _decode(value, column)
    if not isinstance(value, dict | None):
        raise BadRow(f"{column!r} must be an object, not {preview(value)}")
    return dict(value or {})


def _messages(prompt: Any) -> list[Record]:
    if isinstance(prompt, str):
        messages = [{"role": "user", "content": prompt}]
    else:
        messages = [_message(turn) for turn in (prompt if isinstance(prompt, list) else filter(None, [prompt]))]
    questions = [message for message in messages if message["role"] == "user"] or messages
    if not any(message["content"].strip() for message in questions):
        raise BadRow("the prompt is empty")
    return messages


def _message(turn: Any) -> Record:
    if not isinstance(turn, dict) or find_key(turn, "content") is None:
        raise BadRow(f"a message needs a role and content, but this is {preview(turn)}")
    rest = dict(turn)
    role, content = _pop(rest, "role"), _pop(rest, "content")
    if not isinstance(role, str):
        raise BadRow(f"a message has no role: {preview(turn)}")
    parts = [] if content is None else content if isinstance(content, list) else [_number_as_text(content)]
    # Parquet gives every message the keys of every other, as nulls, and templates test for keys.
    others = {key: value for key, value in rest.items() if value is not None}
    return {"role": role.strip().lower(), "content": "".join(map(_part_text, parts)), **others}


def _part_text(part: Any) -> str:
    text = part.get("text") if isinstance(part, dict) and part.get("type", "text") == "text" else part
    if not isinstance(text, str):
        raise BadRow(f"a message holds {preview(part)}, but {TEXT_ONLY}")
    return text
