"""Checks at load that a picture gives the same results on our path as in the model's stock forward."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.attention.plan import use_planned_attention, use_stock_attention
from verl_lite.batch import Batch, Ragged
from verl_lite.batch.batch import media_column
from verl_lite.config.plan import PassPlan
from verl_lite.devices.collectives import largest_over_ranks
from verl_lite.devices.fast_path import is_machine_fault
from verl_lite.engine.heads import Head
from verl_lite.engine.padding import PaddedRows
from verl_lite.engine.parity import REFUSALS, TOLERANCE, first_output, gap_to_stock
from verl_lite.errors import ModelError

RESPONSE_TOKENS = 6


def check_pictures(head: Head, device: torch.device, dtype: torch.dtype) -> None:
    """Every rank must call this together."""
    try:
        gap = largest_over_ranks(_gap_with_a_picture(head, device, dtype))
        problem = f"its results differ from the stock ones by {gap:.1%}" if gap >= TOLERANCE[dtype] else None
    except REFUSALS as error:
        if is_machine_fault(error):
            raise
        problem = f"its forward fails with {type(error).__name__}: {error}"
    if problem:
        raise ModelError(
            f"{head.model.name_or_path} cannot be trained on pictures: with one, {problem}. "
            "docs/images.md lists the models that can."
        )


def _gap_with_a_picture(head: Head, device: torch.device, dtype: torch.dtype) -> float:
    assert head.vision
    context, processed = head.vision.processor.trial()
    batch = Batch(
        {
            "prompt_ids": Ragged.from_rows([context.tokens[:-RESPONSE_TOKENS]]),
            "response_ids": Ragged.from_rows([context.tokens[-RESPONSE_TOKENS:]]),
            "prefix": np.zeros(1, np.int64),
            "media": media_column([context.media]),
        }
    )
    ours = first_output(head, head.prepare(batch, PassPlan(), device))
    use_stock_attention(head.model)
    stock = first_output(head, _StockInputs(batch, processed, device, dtype))
    if head.packs:
        use_planned_attention(head.model)
    return gap_to_stock(ours, stock)


class _StockInputs(PaddedRows):
    """One sequence, for which the model gets all that its processor gave."""

    def __init__(self, batch: Batch, processed: dict[str, Tensor], device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(batch, device)
        self.pictures = None
        self._processed = {
            name: value.to(device, dtype if value.is_floating_point() else None) for name, value in processed.items()
        }

    def model_inputs(self) -> dict[str, Any]:
        return self._processed | {"use_cache": False}
