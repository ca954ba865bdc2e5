"""Linear attention over a packed row: first the runs that stand alone, then those that go on from them, and so on."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.attention.linear import Inputs, Runs, empty_state
from verl_lite.attention.segments import NO_PREFIX, Segments
from verl_lite.attention.ulysses import SequenceGroup
from verl_lite.devices.transfer import to_device


class PackedRecurrence:
    def __init__(self, segments: Segments, group: SequenceGroup) -> None:
        device = segments.device
        self._group = group
        # For each depth in the tree: its runs, and the place of each one's prefix among those of the depth before.
        self._levels: list[tuple[Runs, Tensor]] = []
        place_of = {NO_PREFIX: 0}
        pairs = list(zip(segments.runs, segments.prefixes, strict=True))
        while runs := [run for run, prefix in pairs if prefix in place_of]:
            prefix_places = [place_of[prefix] for _, prefix in pairs if prefix in place_of]
            self._levels.append((Runs(runs, device), to_device(prefix_places, device)))
            place_of = {run: place for place, run in enumerate(runs)}
        tokens = np.concatenate([level.tokens for level, _ in self._levels])
        self._in_the_rows_order = to_device(np.argsort(tokens), device)

    def __call__(self, module: Any, inputs: Inputs) -> Tensor:
        inputs = self._my_heads(module, inputs)
        states = empty_state(module, inputs, sequences=1)
        outputs = []
        for runs, prefix_places in self._levels:
            output, states = runs.run(module, inputs, states.take(prefix_places))
            outputs.append(output)
        return self._group.split_tokens(torch.cat(outputs).index_select(0, self._in_the_rows_order))

    def _my_heads(self, module: Any, inputs: Inputs) -> Inputs:
        """With Ulysses, all tokens for some heads, as in softmax attention."""
        group = self._group
        if group.size == 1:
            return inputs
        widths = [module.key_dim, module.key_dim, module.value_dim]
        by_rank = [part.unflatten(1, (group.size, -1)) for part in inputs.mixed.split(widths, 1)]
        mixed = torch.cat(group.split_heads(*by_rank), 2)[:, 0]
        (gates,) = group.split_heads(torch.stack([inputs.decay, inputs.beta.float()], -1))
        taps = torch.cat([part.chunk(group.size)[group.index] for part in inputs.taps.split(widths)])
        return Inputs(mixed, gates[..., 0], gates[..., 1].to(inputs.beta.dtype), taps)
