"""Which tokens of a packed row see which."""

from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from verl_lite.devices.transfer import to_device

TILE = 64
NO_PREFIX = range(0)


class Sequences:
    """Separate sequences, each with its queries at its last positions.

    `key_rows`, joined end to end, say where each sequence's keys lie. Without them, the keys lie as the queries do.
    """

    def __init__(
        self, query_lengths: list[int], key_lengths: list[int], key_rows: list[np.ndarray] | None, device: torch.device
    ) -> None:
        self.query_lengths = query_lengths
        self.key_lengths = key_lengths
        self.device = device
        self._key_rows = key_rows

    def gather_keys(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Each sequence's keys and values in one piece, for the kernels that need them so."""
        if self._key_rows is None:
            return key, value
        return key.index_select(0, self._key_index), value.index_select(0, self._key_index)

    @cached_property
    def _key_index(self) -> Tensor:
        assert self._key_rows is not None
        return to_device(np.concatenate(self._key_rows), self.device)

    @cached_property
    def varlen_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        """flash-attn's `cu_seqlens_q`, `cu_seqlens_k`, `max_seqlen_q` and `max_seqlen_k`."""
        query_offsets = to_device([0, *accumulate(self.query_lengths)], self.device, torch.int32)
        key_offsets = to_device([0, *accumulate(self.key_lengths)], self.device, torch.int32)
        return query_offsets, key_offsets, max(self.query_lengths), max(self.key_lengths)


class Segments(Sequences):
    """Runs of tokens, end to end. Each run sees its prefix, all that its prefix sees, and then, causally, itself.

    A prefix is empty, or is an earlier run. The runs form trees, depth first, so all that see a run follow it directly.
    A prompt of 5 tokens with responses of 2 and 3 is `Segments([5, 2, 3], device, [range(0), range(5), range(5)])`.

    `tiles`, `paths` and `positions` say the same in tensors, which a compiled layer can take at any size. A run's path
    lists the tokens that it sees before itself. A tile is up to `TILE` tokens of one run, and six numbers: its first
    token, its run's start and stop, its path's start in `paths` and its length, and the end of the tokens that see it.
    """

    def __init__(self, lengths: list[int], device: torch.device, prefixes: list[range] | None = None) -> None:
        self.runs = [range(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
        self.prefixes = prefixes or [NO_PREFIX] * len(lengths)
        self._prefix_of = dict(zip(self.runs, self.prefixes, strict=True))
        self._path_through = {NO_PREFIX: np.arange(0)}  # The runs with one prefix share one path.
        for prefix in self.prefixes:
            if prefix not in self._path_through:
                self._path_through[prefix] = self.keys_of(prefix)

        path_lengths = [len(self._path_through[prefix]) for prefix in self.prefixes]
        key_lengths = [before + length for before, length in zip(path_lengths, lengths, strict=True)]
        key_rows = list(map(self.keys_of, self.runs)) if any(self.prefixes) else None
        super().__init__(lengths, key_lengths, key_rows, device)

        positions = [np.arange(start, stop) for start, stop in zip(path_lengths, key_lengths, strict=True)]
        self.positions = to_device(np.concatenate(positions), device, torch.int32)
        self.tiles = to_device(np.ravel(self._tile_rows()), device, torch.int32)
        # A compiled layer takes a tensor of any length from 2 on.
        self.paths = to_device(np.concatenate([*self._path_through.values(), [0, 0]]), device, torch.int32)

    def keys_of(self, run: range) -> np.ndarray:
        """The tokens that the run's last token sees, by their position."""
        return np.concatenate([self._path_through[self._prefix_of[run]], np.arange(run.start, run.stop)])

    def _tile_rows(self) -> list[tuple[int, ...]]:
        seen_until = {run: run.stop for run in self.runs}
        for run, prefix in reversed(self._prefix_of.items()):
            if prefix:
                seen_until[prefix] = max(seen_until[prefix], seen_until[run])
        path_starts = accumulate(map(len, self._path_through.values()), initial=0)
        path_start = dict(zip(self._path_through, path_starts, strict=False))

        tiles: list[tuple[int, ...]] = []
        for run, prefix in self._prefix_of.items():
            of_run = (run.start, run.stop, path_start[prefix], len(self._path_through[prefix]), seen_until[run])
            tiles += [(first_token, *of_run) for first_token in run[::TILE]]
        return tiles


def readers_of_runs(tiles: Tensor) -> list[tuple[range, int]]:
    """Each run, and the end of the tokens that see it."""
    rows = tiles.view(-1, 6).tolist()
    return [(range(start, stop), seen_until) for first, start, stop, _, _, seen_until in rows if first == start]
