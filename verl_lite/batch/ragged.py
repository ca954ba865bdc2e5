"""A column with a list of numbers in each row."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike


@dataclass(frozen=True, eq=False)
class Ragged:
    """Row i is `values[offsets[i]:offsets[i + 1]]`: [[5, 6], [7]] is values [5, 6, 7] and offsets [0, 2, 3]."""

    values: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_lengths(cls, values: np.ndarray, lengths: ArrayLike) -> "Ragged":
        return cls(values, np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]))

    @classmethod
    def from_rows(cls, rows: Iterable[Any], dtype: DTypeLike) -> "Ragged":
        arrays = [np.asarray(row, dtype) for row in rows]
        return cls.from_lengths(np.concatenate(arrays or [np.empty(0, dtype)]), [len(array) for array in arrays])

    @classmethod
    def concat(cls, parts: Sequence["Ragged"], order: Sequence[int] | None = None) -> "Ragged":
        rows = [row for part in parts for row in part]
        dtype = np.result_type(*{part.values.dtype for part in parts})
        return cls.from_rows(rows if order is None else (rows[at] for at in order), dtype)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, row: int) -> np.ndarray:
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self.values[start:end] for start, end in pairwise(self.offsets.tolist()))

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self.offsets)

    def take(self, rows: ArrayLike) -> "Ragged":
        """Consecutive rows are copied in one piece, and a single such run is not copied at all."""
        index = np.asarray(rows, np.int64)
        starts, ends = self.offsets[index], self.offsets[index + 1]
        runs: list[list[int]] = []
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True):
            if runs and runs[-1][1] == start:
                runs[-1][1] = end
            else:
                runs.append([start, end])
        pieces = [self.values[start:end] for start, end in runs or [[0, 0]]]
        return Ragged.from_lengths(np.concatenate(pieces) if len(pieces) > 1 else pieces[0], ends - starts)

    def slabs(self, size: int = 128) -> Iterator["Ragged"]:
        """Views of `size` rows at a time. Arithmetic on one stays in the cache, and needs no fresh pages."""
        return (self.take(range(start, min(start + size, len(self)))) for start in range(0, len(self), size))

    def like(self, values: np.ndarray) -> "Ragged":
        """Other values in the same shape."""
        return Ragged(values, self.offsets)

    def spread(self, per_row: np.ndarray) -> "Ragged":
        """Each row's number on all of that row's positions."""
        return self.like(np.repeat(per_row, self.lengths))

    def row_sums(self) -> np.ndarray:
        return np.array([row.sum(dtype=np.float64) for row in self], np.float64)

    def where(self, mask: "Ragged") -> "Ragged":
        """Only the positions at which `mask` is true."""
        if mask.values.all():
            return self
        return Ragged.from_lengths(self.values[mask.values], mask.row_sums())

    def filled_with(self, values: np.ndarray) -> "Ragged":
        """For a mask, this undoes `where`: the values go where it is true, and zeros everywhere else."""
        if len(values) == len(self.values):
            return self.like(values)
        filled = np.zeros(len(self.values), values.dtype)
        filled[self.values] = values
        return self.like(filled)
