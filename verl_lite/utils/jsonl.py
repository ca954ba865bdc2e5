"""Reads the records of a run that may still be growing, so a file may be missing or end in half a line."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def read_rows(path: Path) -> Iterator[Row]:
    if path.is_file():
        with path.open(encoding="utf-8", errors="replace") as lines:
            yield from filter(None, map(parse_row, lines))


def parse_row(text: str | bytes) -> Row | None:
    try:
        row = json.loads(text)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None
