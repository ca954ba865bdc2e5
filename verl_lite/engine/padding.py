"""Lays a micro-batch out for a model's stock forward: one sequence in each row, padded on the right."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.batch import Batch
from verl_lite.engine.segments import to_device


class PaddedRows:
    """It is read as a `Pack` is. A causal model never looks ahead at the padding, so it needs no mask."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        prompts, responses = batch["prompt_ids"], batch["response_ids"]
        lengths = prompts.lengths + responses.lengths - 1  # A last token predicts nothing.
        places = np.arange(lengths.max())
        tokens, present = np.zeros((len(batch), len(places)), np.int64), places < lengths[:, None]
        tokens[present] = np.concatenate(
            [part for row in range(len(batch)) for part in (prompts[row], responses[row][:-1])]
        )
        self.input_ids, self.targets = to_device(tokens, device), to_device(responses.values, device)
        self.sources = to_device(np.flatnonzero(present & (places >= prompts.lengths[:, None] - 1)), device)
        self._batch = batch

    def model_inputs(self) -> dict[str, Any]:
        return {"input_ids": self.input_ids, "use_cache": False}

    def column(self, name: str) -> Tensor | None:
        return to_device(self._batch[name].values, self.targets.device) if name in self._batch else None

    def assemble(self, values: Tensor) -> Tensor:
        return values
