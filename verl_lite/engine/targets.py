"""The response tokens for which a rank computes outputs. Observations and tools' results need none."""

import numpy as np
import torch
from torch import Tensor

from verl_lite.attention.ulysses import SequenceGroup
from verl_lite.batch import Batch
from verl_lite.devices.transfer import to_device


class Targets:
    """The hidden state at `sources[i]` predicts the token `targets[i]`."""

    def __init__(
        self, batch: Batch, all_sources: np.ndarray, my_tokens: slice, group: SequenceGroup, device: torch.device
    ) -> None:
        """`all_sources` has an entry for each response token. This rank holds the hidden states of `my_tokens`."""
        is_mine = (all_sources >= my_tokens.start) & (all_sources < my_tokens.stop)
        if "loss_mask" in batch:
            is_mine &= batch["loss_mask"].values.astype(bool)
        self._batch = batch
        self._group = group
        self._total = len(all_sources)
        self._mine = np.flatnonzero(is_mine)
        self._mine_on_device = to_device(self._mine, device)
        self.sources = to_device(all_sources[self._mine] - my_tokens.start, device)
        self.targets = to_device(batch["response_ids"].values[self._mine], device)

    def column(self, name: str) -> Tensor | None:
        """The batch's integers for each target, or None if the batch has no such column."""
        if name not in self._batch:
            return None
        return to_device(self._batch[name].values[self._mine], self.targets.device)

    def assemble(self, values: Tensor) -> Tensor:
        """From a value for each target to one for each response token, with zeros outside the `loss_mask`."""
        return self._group.assemble(values, self._mine_on_device, self._total)
