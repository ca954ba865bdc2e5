"""Lays a micro-batch out as one row of tokens: each prompt once, and then its responses."""

from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import torch

from verl_lite.batch import Batch
from verl_lite.engine.attention import AttentionPlan, PackedAttention, planned_inputs
from verl_lite.engine.kernels import Kernel
from verl_lite.engine.segments import Segments, to_device
from verl_lite.engine.ulysses import SequenceGroup


class Pack:
    """This rank's slice of the layout. The hidden state at `sources[i]` predicts the token `targets[i]`.

    Prompt p q with responses a b c and x y is fed as `p q a b x`, at positions 0 1 2 3 2.
    A last token predicts nothing, so it is left out.
    """

    def __init__(self, batch: Batch, kernel: Kernel, group: SequenceGroup, device: torch.device) -> None:
        layout = _Layout()
        for _, rows in groupby(range(len(batch)), key=lambda row: batch["prefix"][row]):
            members = list(rows)
            layout.add_group(batch["prompt_ids"][members[0]], [batch["response_ids"][row] for row in members])
        # A compiled layer takes any number of tokens but 1.
        if padding := max(-layout.size % group.size, 2 * group.size - layout.size):
            layout.add_segment(np.zeros(padding, np.int64), range(0))

        tensor = partial(to_device, device=device)
        width = layout.size // group.size
        start = group.index * width
        sources = np.concatenate(layout.sources)
        mine = np.flatnonzero((sources >= start) & (sources < start + width))
        self.input_ids = tensor(np.concatenate(layout.tokens)[None, start : start + width])
        self.sources, self.targets = tensor(sources[mine] - start), tensor(batch["response_ids"].values[mine])
        self._batch, self._mine = batch, mine
        self._group, self._places, self._total = group, tensor(mine), len(sources)

        segments = Segments([len(part) for part in layout.tokens], device, layout.prefixes)
        self.position_ids = segments.positions[None, start : start + width].long()
        self.attention: AttentionPlan = PackedAttention(segments, kernel, group)

    def model_inputs(self) -> dict[str, Any]:
        return planned_inputs(self.input_ids, self.position_ids, self.attention)

    def column(self, name: str) -> torch.Tensor | None:
        """The batch's integers for each of this rank's targets, if it has that column."""
        return to_device(self._batch[name].values[self._mine], self.targets.device) if name in self._batch else None

    def assemble(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each of this rank's targets to one for each response token of the micro-batch."""
        return self._group.assemble(values, self._places, self._total)


class _Layout:
    def __init__(self) -> None:
        self.size = 0
        self.tokens: list[np.ndarray] = []
        self.prefixes: list[range] = []
        self.sources: list[np.ndarray] = []

    def add_group(self, prompt: np.ndarray, responses: list[np.ndarray]) -> None:
        if len(responses) == 1:
            whole = self.add_segment(np.concatenate([prompt, responses[0][:-1]]), range(0))
            self.sources.append(np.arange(whole.start + len(prompt) - 1, whole.stop))
            return
        shared = self.add_segment(prompt, range(0))
        for response in responses:
            own = self.add_segment(response[:-1], shared)
            self.sources.append(np.r_[shared.stop - 1, own.start : own.stop])

    def add_segment(self, tokens: np.ndarray, prefix: range) -> range:
        """Tokens that see `prefix` and then themselves."""
        place = range(self.size, self.size + len(tokens))
        if len(tokens):
            self.tokens.append(tokens)
            self.prefixes.append(prefix)
            self.size = place.stop
        return place
