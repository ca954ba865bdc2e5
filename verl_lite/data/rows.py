"""Reads the meaning of one row: verl's format, or a flat table."""

import ast
import json
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from verl_lite.config.schema import DataConfig
from verl_lite.data.records import TOO_DEEP, BadRow, Record, check_limits, find_key, plain_name, preview

MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
TEXT_ONLY = "only text prompts are supported"
LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
MESSAGE_KEY = re.compile(r"""["'](role|content)["']\s*:""", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    messages: list[Record]
    is_plain_text: bool
    data_source: str
    ground_truth: Any
    extra_info: Record


def parse_row(record: Record, config: DataConfig) -> Row:
    for name, value in record.items():
        if plain_name(name) in MEDIA_COLUMNS and not _is_missing(value) and value not in ([], "[]"):
            raise BadRow(f"its column {name!r} is filled, but {TEXT_ONLY}")
    rest = dict(record)
    _require_column(record, config.prompt_key, "data.prompt_key")
    prompt = _number_as_text(_pop(rest, config.prompt_key))
    if isinstance(prompt, str) and LIST_OF_OBJECTS.match(prompt) and MESSAGE_KEY.search(prompt):
        prompt = _decode(prompt, config.prompt_key)
    source = _pop(rest, config.reward_fn_key)
    if isinstance(source, dict | list):
        raise BadRow(f"{config.reward_fn_key!r} must be a name, not {preview(source)}")
    reward_model = _object(_pop(rest, "reward_model"), "reward_model")
    extra_info = _object(_pop(rest, "extra_info"), "extra_info")
    is_flat = not reward_model
    if config.answer_key is not None:
        _require_column(record, config.answer_key, "data.answer_key")
        truth = _pop(dict(record), config.answer_key)  # It may be the prompt's column too.
        _pop(rest, config.answer_key)
    else:
        truth = _pop(rest, "reward_model.ground_truth") if is_flat else _pop(reward_model, "ground_truth")
    return Row(
        messages=_messages(prompt),
        is_plain_text=isinstance(prompt, str),
        data_source=config.default_data_source if source is None else str(source).strip(),
        ground_truth=_number_as_text(truth),
        extra_info=rest | extra_info if is_flat else extra_info,
    )


def _require_column(record: Record, name: str, config_key: str) -> None:
    if find_key(record, name) is None:
        raise BadRow(f"it has no column {name!r}, only {preview(list(record))}. Set {config_key} to the right one")


def _is_missing(value: Any) -> bool:
    """Null, a spreadsheet's empty cell, or pandas' NaN."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def _pop(record: Record, name: str) -> Any:
    key = find_key(record, name)
    value = None if key is None else record.pop(key)
    return None if _is_missing(value) else value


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
            value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
    except (RecursionError, MemoryError):
        raise BadRow(TOO_DEEP) from None
    except (ValueError, SyntaxError, TypeError):
        raise BadRow(f"{column!r} is not valid JSON: {preview(text)}") from None
    check_limits(value)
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
