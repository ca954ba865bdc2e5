"""Finds out at load whether a model that cannot be packed may be cached, batched and padded."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.batch import Context
from verl_lite.devices.fast_path import is_machine_fault
from verl_lite.engine.parity import REFUSALS, TOLERANCE, gap_to_stock
from verl_lite.rollout.hf.static_batch import StaticBatch, UncachedBatch


@dataclass(frozen=True)
class Abilities:
    caches: bool  # Whether the model's cache gives the results of a pass without it.
    batches: bool  # Whether rows of one length may share a batch.
    pads: bool  # Whether rows of any lengths may share a batch.
    row_bytes: int  # The size of the cache of one row with a full context.


def find_abilities(model: Any, context: int) -> Abilities:
    """A recurrent layer that ignores the mask would read the padding, and not every cache can drop a row."""
    vocab_size = model.config.get_text_config().vocab_size
    first, second, third = np.random.default_rng(0).integers(vocab_size, size=(3, min(9, context)))
    if not _cache_is_exact(model, first):
        return Abilities(caches=False, batches=False, pads=False, row_bytes=1)

    length = max(1, len(first) - 2)
    alone = StaticBatch(model, [Context(first[:length])])
    bytes_at_length = alone.cache_bytes
    alone.extend(first[-1:])
    bytes_per_token = alone.cache_bytes - bytes_at_length
    row_bytes = bytes_at_length + bytes_per_token * max(0, context - length)

    batches = _batch_is_exact(model, [first, second, second, third])
    shorter = second[min(3, length - 1) :]
    shortest = third[min(6, length - 1) :]
    pads = batches and _batch_is_exact(model, [first, shorter, shorter, shortest])
    return Abilities(caches=True, batches=batches, pads=pads, row_bytes=row_bytes)


def _cache_is_exact(model: Any, sequence: np.ndarray) -> bool:
    try:
        batch = StaticBatch(model, [Context(sequence[:-1])])
        batch.extend(sequence[-1:])
    except REFUSALS as error:
        if is_machine_fault(error):
            raise
        return False
    stock = UncachedBatch(model, [Context(sequence)]).logits
    return _agree(batch.logits, stock, model.dtype)


def _batch_is_exact(model: Any, sequences: list[np.ndarray]) -> bool:
    """The first row leaves before the last token is read, to try the dropping of rows too."""
    staying = sequences[1:]
    try:
        batch = StaticBatch(model, [Context(sequence[:-1]) for sequence in sequences])
        batch.keep(list(range(1, len(sequences))))
        batch.extend(np.array([sequence[-1] for sequence in staying]))
    except REFUSALS as error:
        if is_machine_fault(error):
            raise
        return False
    stock = torch.cat([StaticBatch(model, [Context(sequence)]).logits for sequence in staying])
    return _agree(batch.logits, stock, model.dtype)


def _agree(logits: Tensor, stock: Tensor, dtype: torch.dtype) -> bool:
    return gap_to_stock(logits.float(), stock.float()) < TOLERANCE[dtype]
