"""The table that travels between the driver and the workers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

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
        if np.array_equal(index, np.arange(len(self))):
            return self
        return Batch(
            {name: col.take(index) if isinstance(col, Ragged) else col[index] for name, col in self.columns.items()},
            self.meta,
        )

    @staticmethod
    def concat(parts: Sequence["Batch"], order: Sequence[int] | None = None) -> "Batch":
        """The rows of all parts, with the first part's `meta`. An `order` does as `take`, without a second copy."""
        filled = [part for part in parts if len(part)] or [parts[0]]

        def join(pieces: list[Any]) -> Any:
            if isinstance(pieces[0], Ragged):
                return Ragged.concat(pieces, order)
            return np.concatenate(pieces)[slice(None) if order is None else list(order)]

        return Batch({name: join([part[name] for part in filled]) for name in filled[0].columns}, parts[0].meta)

    @staticmethod
    def reassemble(parts: Sequence["Batch"], rows: Sequence[Sequence[int]]) -> "Batch":
        """Undo `[batch.take(some) for some in rows]`."""
        return Batch.concat(parts, np.argsort([row for some in rows for row in some]).tolist())
