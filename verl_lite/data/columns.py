"""Finds a value in a row by a name that the user wrote in code or in the config."""

import math
from typing import TYPE_CHECKING, Any

from verl_lite.data.records import Record, plain_name

if TYPE_CHECKING:  # A reward process imports this file, and should start quickly.
    from verl_lite.data.rows import Row


def column_of(row: "Row", name: str) -> Any:
    return find_column(row.columns, row.extra_info, name)


def find_column(columns: Record, extra_info: Record, name: str) -> Any:
    """A column, or else a key of `extra_info`. Letter case and spacing may differ. What is missing is None."""
    for place in (columns, extra_info):
        alike = (value for key, value in place.items() if plain_name(str(key)) == plain_name(name))
        value = place[name] if name in place else next(alike, None)
        if value is not None and not (isinstance(value, float) and math.isnan(value)):
            return value
    return None
