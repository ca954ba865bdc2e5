"""The order in which the rows of a mix are visited."""

import zlib
from typing import Any

import numpy as np

from verl_lite.config.schema import DataConfig
from verl_lite.data.sampler import PromptSampler


class MixSampler(PromptSampler):
    """Each row goes to the source that is owed most, so no source is ever far from its share.

    A source goes through its own rows, and starts again when it has run out. An epoch of the run ends when as many
    rows have been drawn as all sources have together.
    """

    def __init__(self, config: DataConfig, rows_of: dict[str, range], seed: int) -> None:
        super().__init__(sum(map(len, rows_of.values())), False, seed)
        self._settings = config.sources
        self._rows_of = {name: rows for name, rows in rows_of.items() if rows}
        self._owed = dict.fromkeys(self._rows_of, 0.0)
        self._samplers = {
            name: PromptSampler(len(rows), config.shuffle, seed + zlib.crc32(name.encode()))
            for name, rows in self._rows_of.items()
        }

    def take(self, count: int, step: int = 1) -> np.ndarray:
        super().take(count)
        weights = {name: self._settings[name].weight_at(step) for name in self._rows_of}
        total = sum(weights.values())
        shares = {name: weight / total for name, weight in weights.items() if weight}
        rows = []
        for _ in range(count):
            for name, share in shares.items():
                self._owed[name] += share
            chosen = max(shares, key=self._owed.__getitem__)
            self._owed[chosen] -= 1
            rows.append(self._rows_of[chosen][self._samplers[chosen].take(1)[0]])
        return np.array(rows)

    def state(self) -> dict[str, Any]:
        sources = {name: sampler.state() | {"owed": self._owed[name]} for name, sampler in self._samplers.items()}
        return super().state() | {"sources": sources}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        for name in self._samplers.keys() & state.get("sources", {}).keys():
            self._samplers[name].restore(state["sources"][name])
            self._owed[name] = state["sources"][name]["owed"]
