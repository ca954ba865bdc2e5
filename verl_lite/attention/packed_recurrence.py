"""Linear attention over a packed row: first the runs that stand alone, then those that go on from a prompt."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.attention.linear import Inputs, Runs, empty_state
from verl_lite.attention.segments import Segments
from verl_lite.attention.ulysses import SequenceGroup
from verl_lite.devices.transfer import to_device


class PackedRecurrence:
    def __init__(self, segments: Segments, group: SequenceGroup) -> None:
        device = segments.device
        pairs = list(zip(segments.runs, segments.prefixes, strict=True))
        alone = [run for run, prefix in pairs if not prefix]
        later = [run for run, prefix in pairs if prefix]
        place_of = {run: place for place, run in enumerate(alone)}
        self._group = group
        self._count = len(alone)
        self._alone = Runs(alone, device)
        self._later = Runs(later, device) if later else None
        self._prompt_of_later = to_device([place_of[prefix] for _, prefix in pairs if prefix], device)
        tokens = np.concatenate([runs.tokens for runs in (self._alone, self._later) if runs])
        self._in_the_rows_order = to_device(np.argsort(tokens), device)

    def __call__(self, module: Any, inputs: Inputs) -> Tensor:
        inputs = self._my_heads(module, inputs)
        output, states = self._alone.run(module, inputs, empty_state(module, inputs, self._count))
        if self._later:
            later_output, _ = self._later.run(module, inputs, states.take(self._prompt_of_later))
            output = torch.cat([output, later_output])
        return self._group.split_tokens(output.index_select(0, self._in_the_rows_order))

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
