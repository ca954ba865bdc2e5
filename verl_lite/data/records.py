"""What all readers share: the limits on a row, and how column names are matched."""

import re
from functools import lru_cache
from typing import Any

Record = dict[str, Any]

MAX_ROW_CHARS = 16_000_000  # Generous, because the ground truth of a coding task holds its test cases.
MAX_NESTING = 32
TOO_LARGE = f"it is larger than the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """Why a row cannot be used. Whoever catches it adds the file and the row."""


def check_limits(value: Any) -> None:
    size, level = 0, [value]
    for _ in range(MAX_NESTING + 1):
        below: list[Any] = []
        for item in level:
            size += len(item) if isinstance(item, str | bytes) else 1
            if isinstance(item, dict | list | tuple):
                below.extend(item.values() if isinstance(item, dict) else item)
        if size + len(below) > MAX_ROW_CHARS:
            raise BadRow(TOO_LARGE)
        if not below:
            return
        level = below
    raise BadRow(TOO_DEEP)


@lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """' Data Source' -> 'data_source'."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def find_key(record: Record, name: str) -> str | None:
    """The key that is `name`, or else the one that differs from it only in letter case and spacing."""
    if name in record:
        return name
    matches = [key for key in record if plain_name(str(key)) == plain_name(name)]
    if len(matches) > 1:
        raise BadRow(f"both {matches[0]!r} and {matches[1]!r} could be {name!r}; rename one")
    return matches[0] if matches else None


def preview(value: Any) -> str:
    text = repr(value[:200] if isinstance(value, str) else value)
    return text if len(text) <= 120 else f"{text[:117]}..."
