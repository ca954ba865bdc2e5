"""What all readers share: a row's place, its limits, and how column names are matched."""

import logging
import re
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

logger = logging.getLogger("verl_lite")
Record = dict[str, Any]

CONTAINERS = (dict, list, tuple)
MAX_NESTING = 32
TOO_LARGE = "it is larger than data.max_row_mb allows"
TOO_DEEP = f"it is nested deeper than the limit of {MAX_NESTING} levels"


class BadRow(Exception):
    """Why a row cannot be used. Whoever catches it adds the file and the row."""


@dataclass
class Place:
    """Where a row is. Rows count from 1, and the line is shown where a header or blank lines make it differ."""

    file: str
    row: int = 1
    line: int | None = None
    encoding: str = "utf-8"
    folder: Path | None = None

    def __str__(self) -> str:
        if self.line in (None, self.row):
            return f"{self.file}, row {self.row}"
        return f"{self.file}, row {self.row} (line {self.line})"


def check_nesting(value: Any, depth: int = 1) -> None:
    if depth > MAX_NESTING:
        raise BadRow(TOO_DEEP)
    if not isinstance(value, CONTAINERS):
        return
    items = value.values() if isinstance(value, dict) else value
    for item in items:
        if item and isinstance(item, CONTAINERS):
            check_nesting(item, depth + 1)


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
