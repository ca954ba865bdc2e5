"""Which tokens of a packed row see which."""

from functools import cached_property
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor


class Segments:
    """Runs of tokens, end to end. Each sees its prefix and then, causally, itself.

    A prefix is empty, or is an earlier run. Runs with the same prefix follow it directly, as responses their prompt.
    """

    def __init__(self, lengths: list[int], device: torch.device, prefixes: list[range] | None = None) -> None:
        self.device, self.query_lengths = device, lengths
        self.runs = [range(end - length, end) for length, end in zip(lengths, accumulate(lengths), strict=True)]
        self.prefixes = prefixes or [range(0)] * len(lengths)
        self.key_lengths = [len(prefix) + length for prefix, length in zip(self.prefixes, lengths, strict=True)]

    def repeat_prefixes(self, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """For kernels that know only separate sequences: each run's keys, after a copy of its prefix's."""
        if not any(self.prefixes):
            return key, value
        return key.index_select(0, self._key_index), value.index_select(0, self._key_index)

    @cached_property
    def _key_index(self) -> Tensor:
        parts = [
            np.arange(part.start, part.stop) for pair in zip(self.prefixes, self.runs, strict=True) for part in pair
        ]
        return torch.tensor(np.concatenate(parts)).to(self.device, non_blocking=True)

    @cached_property
    def varlen_arguments(self) -> tuple[Tensor, Tensor, int, int]:
        query_ends, key_ends = (
            torch.tensor([0, *accumulate(lengths)], dtype=torch.int32).to(self.device, non_blocking=True)
            for lengths in (self.query_lengths, self.key_lengths)
        )
        return query_ends, key_ends, max(self.query_lengths), max(self.key_lengths)
