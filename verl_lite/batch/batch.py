"""The table that travels between the driver and the workers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from verl_lite.batch.context import Media
from verl_lite.batch.ragged import Ragged


@dataclass(frozen=True, eq=False)
class Batch:
    """Named columns of equal length: numpy arrays with a value a row, or `Ragged` with a value a token.

    Rows with the same `prefix` share their `prompt_ids`. `meta` holds what belongs to no row.
    """

    columns: dict[str, Any]
    meta: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        lengths = {name: len(column) for name, column in self.columns.items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The columns of a batch must have one length, not {lengths}")

    def __len__(self) -> int:
        return len(next(iter(self.columns.values()), ()))

    def __contains__(self, name: str) -> bool:
        return name in self.columns

    def __getitem__(self, name: str) -> Any:
        return self.columns[name]

    def with_columns(self, **columns: Any) -> "Batch":
        return Batch(self.columns | columns, self.meta)

    def select(self, *names: str) -> "Batch":
        return Batch({name: self.columns[name] for name in names}, self.meta)

    def take(self, rows: ArrayLike) -> "Batch":
        index = np.asarray(rows, np.int64)
        if len(index) == len(self) and np.array_equal(index, np.arange(len(self))):
            return self
        return Batch({name: _take(column, index) for name, column in self.columns.items()}, self.meta)

    @staticmethod
    def concat(parts: Sequence["Batch"]) -> "Batch":
        """The rows of all parts, with the first part's `meta`. A part with no rows need not have the columns."""
        filled = [part for part in parts if len(part)] or [parts[0]]
        columns = {name: _concat([part[name] for part in filled]) for name in filled[0].columns}
        return Batch(columns, parts[0].meta)

    @staticmethod
    def reassemble(parts: Sequence["Batch"], rows: Sequence[Sequence[int]]) -> "Batch":
        """Undo `[batch.take(some) for some in rows]`."""
        return Batch.concat(parts).take(np.argsort([row for some in rows for row in some]))


def media_column(rows: Sequence[tuple[Media, ...]]) -> np.ndarray:
    """The column `media`: for each row, the pictures of its prompt and then of its response."""
    return np.fromiter(rows, object, len(rows))


def media_of(batch: Batch) -> list[tuple[Media, ...]]:
    return batch["media"].tolist() if "media" in batch else [()] * len(batch)


def _take(column: Any, index: np.ndarray) -> Any:
    return column.take(index) if isinstance(column, Ragged) else column[index]


def _concat(pieces: list[Any]) -> Any:
    return Ragged.concat(pieces) if isinstance(pieces[0], Ragged) else np.concatenate(pieces)
