"""Which tokens of a packed row see which."""

from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

TILE = 64


def to_device(array: np.ndarray | list[int], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A copy, made without waiting for the device."""
    return torch.tensor(array, dtype=dtype).to(device, non_blocking=True)


class Sequences:
    """Separate sequences, each with its queries at its last positions. `key_rows` says where their keys lie."""

    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], key_rows: list[np.ndarray] | None, device: torch.device
    ) -> None:
        """With no `key_rows`, the keys lie end to end as the queries do."""
        self.query_lengths, self.key_lengths, self._key_rows, self.device = query_lengths, key_lengths, key_rows, device

    def gather_keys(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """For kernels that need each sequence's keys in one piece."""
        if self._key_rows is None:
            return key, value
        return key.index_select(0, self._key_index), value.index_select(0, self._key_index)

    @cached_property
    def _key_index(self) -> Tensor:
        return to_device(np.concatenate(self._key_rows or []), self.device)

    @cached_property
    def varlen_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        query_ends, key_ends = (
            to_device([0, *accumulate(lengths)], self.device, torch.int32)
            for lengths in (self.query_lengths, self.key_lengths)
        )
        return query_ends, key_ends, max(self.query_lengths), max(self.key_lengths)


class Segments(Sequences):
    """Runs of tokens, end to end. Each sees its prefix and then, causally, itself.

    A prefix is empty, or is an earlier run. Runs with the same prefix follow it directly, as responses their prompt.

    `tiles` and `positions` say the same in tensors, which a compiled layer can take at any size. A tile is up to `TILE`
    tokens of one run, and six numbers: its first token, its run's start and stop, its prefix's start and length, and
    the end of the tokens that see it.
    """

    def __init__(self, lengths: list[int], device: torch.device, prefixes: list[range] | None = None) -> None:
        self.runs = [range(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
        self.prefixes = prefixes or [range(0)] * len(lengths)
        pairs = list(zip(self.prefixes, self.runs, strict=True))
        parts = [np.arange(part.start, part.stop) for pair in pairs for part in pair] if any(self.prefixes) else None
        super().__init__(lengths, [len(prefix) + len(run) for prefix, run in pairs], parts, device)
        last_reader = {prefix: run.stop for prefix, run in pairs}
        self.seen_until = [last_reader.get(run, run.stop) for run in self.runs]
        tiles = [
            (first, run.start, run.stop, prefix.start, len(prefix), end)
            for (prefix, run), end in zip(pairs, self.seen_until, strict=True)
            for first in run[::TILE]
        ]
        positions = np.concatenate([len(prefix) + np.arange(len(run)) for prefix, run in pairs])
        self.tiles, self.positions = (to_device(one, device, torch.int32) for one in (np.ravel(tiles), positions))

    @classmethod
    def from_tiles(cls, tiles: Tensor) -> "Segments":
        firsts = [tile for tile in tiles.view(-1, 6).tolist() if tile[0] == tile[1]]
        prefixes = [range(start, start + length) for *_, start, length, _ in firsts]
        return cls([stop - start for _, start, stop, *_ in firsts], tiles.device, prefixes)
