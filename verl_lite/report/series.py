"""Reads metrics.jsonl into a series for each metric."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import from_json

from verl_lite.utils.jsonl import Row, parse_row
from verl_lite.utils.redaction import printable

NUMBERS = {int, float, bool, type(None)}


class Series(NamedTuple):
    """The steps rise, and a value that was not finite is NaN."""

    steps: np.ndarray
    values: np.ndarray

    @property
    def finite(self) -> np.ndarray:
        return self.values[np.isfinite(self.values)]

    @property
    def last(self) -> float | None:
        return float(finite[-1]) if len(finite := self.finite) else None


EMPTY = Series(np.empty(0, int), np.empty(0))


def read_metrics(path: Path) -> dict[str, Series]:
    # A long run has millions of values but few kinds of line, so each kind becomes one array.
    lines_by_names: dict[tuple[str, ...], list[list[Any]]] = {}
    for number, row in enumerate(_rows(path)):
        if isinstance(step := row.pop("step", None), int):
            if not NUMBERS.issuperset(map(type, row.values())):
                row = {name: value for name, value in row.items() if type(value) in NUMBERS}
            lines_by_names.setdefault(tuple(row), []).append([number, step, *row.values()])
    pieces: dict[str, list[np.ndarray]] = {}
    for names, lines in lines_by_names.items():
        table = np.array(lines, float)
        for column, name in enumerate(names, 2):
            pieces.setdefault(printable(name), []).append(table[:, [0, 1, column]])
    return {name: _latest_of_each_step(np.concatenate(parts)) for name, parts in pieces.items()}


def _rows(path: Path) -> Iterator[Row]:
    """pydantic's parser reads numbers several times as fast as `json`, which gets only the lines that it rejects."""
    if path.is_file():
        with path.open("rb") as lines:
            for line in lines:
                try:
                    row = from_json(line)
                except ValueError:
                    row = parse_row(line)
                if isinstance(row, dict):
                    yield row


def _latest_of_each_step(points: np.ndarray) -> Series:
    """A step that was repeated after a restart replaces its first attempt."""
    _, steps, values = points[np.argsort(-points[:, 0], kind="stable")].T
    unique, places = np.unique(steps, return_index=True)
    values = values[places]
    return Series(unique.astype(int), np.where(np.isfinite(values), values, np.nan))
