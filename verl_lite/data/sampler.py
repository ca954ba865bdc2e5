"""The order in which training rows are visited."""

from typing import Any

import numpy as np


class PromptSampler:
    """Endless batches of row indices. An epoch's order depends on (seed, epoch) alone, so two numbers resume it."""

    def __init__(self, rows: int, shuffle: bool, seed: int) -> None:
        self._rows = rows
        self._shuffle = shuffle
        self._seed = seed
        self._move_to(epoch=0, position=0)

    def take(self, count: int, step: int = 1) -> np.ndarray:
        """A step's batch. Where the epoch has fewer rows left, they are dropped and the next epoch begins."""
        if not 0 < count <= self._rows:
            raise ValueError(f"Cannot take a batch of {count} from {self._rows} rows.")
        if self.epoch_of_next(count) > self.epoch:
            self._move_to(self.epoch + 1, position=0)
        self._position += count
        return self._order[self._position - count : self._position].copy()

    def epoch_of_next(self, count: int) -> int:
        """The epoch that `take(count)` would draw from."""
        return self.epoch + 1 if self._position + count > self._rows else self.epoch

    def state(self) -> dict[str, Any]:
        return {"epoch": self.epoch, "position": self._position}

    def restore(self, state: dict[str, Any]) -> None:
        self._move_to(state["epoch"], state["position"])

    def _move_to(self, epoch: int, position: int) -> None:
        self.epoch = epoch
        self._position = position
        self._order = np.arange(self._rows)
        if self._shuffle:
            np.random.default_rng([self._seed, epoch]).shuffle(self._order)
