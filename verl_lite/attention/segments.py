"""Which tokens of a packed row see which."""

from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from verl_lite.devices.transfer import to_device

TILE = 64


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
    """Runs of tokens, end to end. Each run sees its prefix and then, causally, itself.

    A prefix is empty, or is an earlier run. Runs with the same prefix follow it directly, as responses their prompt.
    A prompt of 5 tokens with responses of 2 and 3 is `Segments([5, 2, 3], device, [range(0), range(5), range(5)])`.

    `tiles` and `positions` say the same in tensors, which a compiled layer can take at any size. A tile is up to `TILE`
    tokens of one run, and six numbers: its first token, its run's start and stop, its prefix's start and length, and
    the end of the tokens that see it.
    """

    def __init__(self, lengths: list[int], device: torch.device, prefixes: list[range] | None = None) -> None:
        self.runs = [range(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
        self.prefixes = prefixes or [range(0)] * len(lengths)
        pairs = list(zip(self.prefixes, self.runs, strict=True))
        key_lengths = [len(prefix) + len(run) for prefix, run in pairs]
        super().__init__(lengths, key_lengths, self._rows_of_keys(), device)

        # For each run, the end of the last run that sees it. A run that is no prefix is seen only by itself.
        last_reader_end = {prefix: run.stop for prefix, run in pairs}
        self.seen_until = [last_reader_end.get(run, run.stop) for run in self.runs]

        self.tiles = to_device(np.ravel(self._tile_rows()), device, torch.int32)
        positions = [len(prefix) + np.arange(len(run)) for prefix, run in pairs]
        self.positions = to_device(np.concatenate(positions), device, torch.int32)

    @classmethod
    def from_tiles(cls, tiles: Tensor) -> "Segments":
        lengths = []
        prefixes = []
        for first_token, run_start, run_stop, prefix_start, prefix_length, _ in tiles.view(-1, 6).tolist():
            if first_token == run_start:
                lengths.append(run_stop - run_start)
                prefixes.append(range(prefix_start, prefix_start + prefix_length))
        return cls(lengths, tiles.device, prefixes)

    def _rows_of_keys(self) -> list[np.ndarray] | None:
        if not any(self.prefixes):
            return None
        rows = []
        for prefix, run in zip(self.prefixes, self.runs, strict=True):
            rows.append(np.arange(prefix.start, prefix.stop))
            rows.append(np.arange(run.start, run.stop))
        return rows

    def _tile_rows(self) -> list[tuple[int, ...]]:
        tiles: list[tuple[int, ...]] = []
        for prefix, run, seen_until in zip(self.prefixes, self.runs, self.seen_until, strict=True):
            for first_token in run[::TILE]:
                tiles.append((first_token, run.start, run.stop, prefix.start, len(prefix), seen_until))
        return tiles
