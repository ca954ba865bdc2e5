"""Lays a micro-batch out for a model's stock forward: one sequence in each row, padded on the right."""

from typing import Any

import numpy as np
import torch

from verl_lite.attention.ulysses import sequence_group
from verl_lite.batch import Batch
from verl_lite.batch.batch import media_of
from verl_lite.devices.transfer import to_device
from verl_lite.engine.targets import Targets
from verl_lite.models.picture_places import Stretch, place_pictures


class PaddedRows(Targets):
    """A padded micro-batch, which a head reads as it reads a `Pack`.

    A causal model never looks ahead at the padding, so no attention mask is needed.
    """

    def __init__(self, batch: Batch, device: torch.device) -> None:
        prompts = batch["prompt_ids"]
        responses = batch["response_ids"]
        lengths = prompts.lengths + responses.lengths - 1  # A last token predicts nothing, so it is left out.
        tokens = np.zeros((len(batch), lengths.max()), np.int64)
        for row, length in enumerate(lengths):
            tokens[row, :length] = np.concatenate([prompts[row], responses[row][:-1]])
        self.input_ids = to_device(tokens, device)
        self.pictures = place_pictures(tokens, [Stretch(media, 0, tokens.shape[1]) for media in media_of(batch)])

        positions = np.arange(tokens.shape[1])
        predicts_a_target = (positions >= prompts.lengths[:, None] - 1) & (positions < lengths[:, None])
        super().__init__(batch, np.flatnonzero(predicts_a_target), slice(0, tokens.size), sequence_group(1), device)
        # Padding counts as the longest row, or its positions would make a short row's rotary frequencies long ones.
        self.sequence_lengths = np.where(positions < lengths[:, None], lengths[:, None], lengths.max()) + 1

    def model_inputs(self) -> dict[str, Any]:
        return {"input_ids": self.input_ids, "use_cache": False}

    def lay_out(self, per_token: list[np.ndarray | None], filler: np.ndarray) -> np.ndarray:
        return np.concatenate([filled_slice(values, 0, self.input_ids.shape[1], filler) for values in per_token])


def filled_slice(values: np.ndarray | None, start: int, length: int, filler: np.ndarray) -> np.ndarray:
    """Exactly `length` entries from `start` on, with the `filler` where there are no more."""
    filled = np.repeat(filler[None], length, axis=0)
    if values is not None:
        present = values[start : start + length]
        filled[: len(present)] = present
    return filled
