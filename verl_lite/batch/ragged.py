"""A column with a list of numbers in each row."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


class Ragged:
    """Row i is `values[offsets[i]:offsets[i + 1]]`: [[5, 6], [7]] is values [5, 6, 7] and offsets [0, 2, 3].

    A column that is made from rows keeps them where they are, and joins them only when `values` is read or the column
    is sent. So the driver can collect, reorder and split a step's rows without copying their tokens.
    """

    def __init__(self, offsets: np.ndarray, values: np.ndarray | None, rows: list[np.ndarray] | None = None) -> None:
        self.offsets = offsets
        self._values = values
        self._rows = rows

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: ArrayLike) -> "Ragged":
        return cls(_offsets(lengths), values)

    @classmethod
    def from_rows(cls, rows: Iterable[Any], dtype: DTypeLike | None = None) -> "Ragged":
        arrays = [np.asarray(row, dtype) for row in rows]
        if not arrays:
            return cls.from_lengths(np.empty(0, dtype), [])
        return cls(_offsets(list(map(len, arrays))), None, arrays)

    @classmethod
    def concat(cls, parts: Sequence["Ragged"]) -> "Ragged":
        rows = [row for part in parts for row in part.rows]
        if not rows:
            return parts[0]
        return cls(_offsets(np.concatenate([part.lengths for part in parts])), None, rows)

    @property
    def values(self) -> np.ndarray:
        if self._values is None:
            self._values = np.concatenate(self.rows)
            self._rows = None  # From now on the rows are views of the values.
        return self._values

    @property
    def rows(self) -> list[np.ndarray]:
        if self._rows is None:
            values = self.values
            self._rows = [values[start:end] for start, end in pairwise(self.offsets.tolist())]
        return self._rows

    @property
    def lengths(self) -> np.ndarray:
        return self.offsets[1:] - self.offsets[:-1]

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.rows[row]

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.rows)

    def __reduce__(self) -> tuple[type["Ragged"], tuple[np.ndarray, np.ndarray]]:
        """A column travels as one array. That copy is not kept, so the next rank's share can reuse its memory."""
        values = np.concatenate(self.rows) if self._values is None else self._values
        return Ragged, (self.offsets, values)

    def take(self, rows: ArrayLike) -> "Ragged":
        index = np.asarray(rows, np.int64)
        if not len(index):
            sample = self.rows[0] if len(self) else self.values
            return Ragged.from_lengths(sample[:0], [])
        all_rows = self.rows
        lengths = self.offsets[index + 1] - self.offsets[index]
        return Ragged(_offsets(lengths), None, [all_rows[row] for row in index.tolist()])

    def like(self, values: np.ndarray) -> "Ragged":
        """Other values in the same shape."""
        return Ragged(self.offsets, values)

    def spread(self, per_row: np.ndarray) -> "Ragged":
        """Each row's number on all of that row's positions."""
        return self.like(np.repeat(per_row, self.lengths))

    def row_sums(self) -> np.ndarray:
        return np.array([row.sum(dtype=np.float64) for row in self], np.float64)

    def joined_by(self, owner: np.ndarray) -> "Ragged":
        """Adjacent rows with the same `owner` become one row, as the sequences of an episode do."""
        starts = np.flatnonzero(np.diff(owner, prepend=-1))
        return Ragged(np.append(self.offsets[starts], self.offsets[-1]), self.values)

    def where(self, mask: "Ragged") -> "Ragged":
        """Only the positions at which `mask` is true."""
        if mask.values.all():
            return self
        return Ragged.from_lengths(self.values[mask.values], mask.row_sums())

    def filled_with(self, values: np.ndarray) -> "Ragged":
        """For a mask, this undoes `where`: the values go where it is true, and zeros everywhere else."""
        if len(values) == self.offsets[-1]:
            return self.like(values)
        filled = np.zeros(len(self.values), values.dtype)
        filled[self.values] = values
        return self.like(filled)


def _offsets(lengths: ArrayLike) -> np.ndarray:
    lengths = np.asarray(lengths, np.int64)
    offsets = np.zeros(len(lengths) + 1, np.int64)
    lengths.cumsum(out=offsets[1:])
    return offsets
