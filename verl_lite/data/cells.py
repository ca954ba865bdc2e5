"""Reads one cell of a row, so that a spreadsheet, pandas and JSON all give the same value."""

import ast
import json
import math
from decimal import Decimal
from typing import Any

from pydantic import TypeAdapter, ValidationError

from verl_lite.data.records import TOO_DEEP, BadRow, Record, check_nesting, find_key, preview

FLAG = TypeAdapter(bool)


def read_cell(record: Record, name: str, if_empty: str | None = None) -> Any:
    """Letter case and spacing may differ. A missing value is null, pandas' NaN, or a spreadsheet's empty cell."""
    value = record.get(find_key(record, name) or name)
    if isinstance(value, float) and math.isnan(value):
        return None
    return if_empty if value == "" else value


def pop_cell(record: Record, name: str, if_empty: str | None = None) -> Any:
    value = read_cell(record, name, if_empty)
    record.pop(find_key(record, name) or name, None)
    return value


def number_as_text(value: Any) -> Any:
    """18, 18.0 and "18" are one answer, stored by different programs."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:
        return str(int(value))
    return str(value) if isinstance(value, int | float | Decimal) and not isinstance(value, bool) else value


def decode_cell(text: str, column: str) -> Any:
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


def as_object(value: Any, column: str) -> Record:
    if isinstance(value, str):
        value = decode_cell(value, column) if value.strip() else None
    if not isinstance(value, dict | None):
        raise BadRow(f"{column!r} must be an object, not {preview(value)}")
    return dict(value or {})


def as_list(value: Any, column: str) -> list[Any]:
    if isinstance(value, str):
        value = decode_cell(value, column) if value.strip() else None
    if not isinstance(value, list | None):
        raise BadRow(f"{column!r} must be a list, not {preview(value)}")
    return value or []


def as_flag(value: Any, column: str) -> bool | None:
    """A table spells a flag as text, such as FALSE, no or 0."""
    if isinstance(value, str):
        value = value.strip().removesuffix(".0") or None  # pandas writes 0.0 in a column that has gaps.
    if value is None:
        return None
    try:
        return FLAG.validate_python(value)
    except ValidationError:
        raise BadRow(f"{column!r} must be true or false, or else 1 or 0, not {preview(value)}") from None
