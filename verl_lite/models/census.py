"""Counts a model's values, to prove that a copy of it holds them all, however that copy fuses or shards its tensors."""

import re
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from verl_lite.models.weights import Weights
from verl_lite.utils.progress import report_progress

BINS = 1021  # A prime, so that a value's bin depends on all its bits.
PIECE = 1 << 24
LAYER = re.compile(r"(?:^|\.)(\d+)\.")
# For each part of the model: how often each value occurs.
Census = dict[str, np.ndarray]
VECTORS = "norms and biases"


@torch.no_grad()
def take_census(weights: Weights) -> Census:
    census: Census = {}
    for name, tensor in weights:
        if tensor.is_floating_point():
            part = _part_of(name, tensor)
            census[part] = census.get(part, 0) + _count_values(tensor)
            report_progress()
    return census


def lost_values(sent: Census, received: Iterable[Census], compares_vectors: bool) -> dict[str, int]:
    """For each part, the values that the `received` shards lack. Padding and replicas only add values."""
    shards = list(received)
    lost = {}
    for part, counts in sent.items():
        arrived = sum(shard.get(part, 0) for shard in shards)
        missing = int(np.maximum(counts - arrived, 0).sum())
        if missing and (compares_vectors or not part.endswith(VECTORS)):
            lost[part] = missing
    return lost


def _part_of(name: str, tensor: Tensor) -> str:
    """Libraries name their tensors differently, but number their layers alike."""
    layer = LAYER.search(name)
    # An expert's biases are stacked into a matrix here, and need not be elsewhere.
    is_matrix = tensor.squeeze().ndim > 1 and "bias" not in name
    kind = "matrices" if is_matrix else VECTORS
    if layer:
        return f"layer {layer[1]}'s {kind}"
    return f"the outer {kind}"


def _count_values(tensor: Tensor) -> np.ndarray:
    """Values are counted in bf16, since one side may keep a tensor in fp32 that the other does not."""
    counts = torch.zeros(BINS, dtype=torch.int64, device=tensor.device)
    for piece in tensor.reshape(-1).split(PIECE):
        bins = piece.to(torch.bfloat16).view(torch.int16).int() % BINS
        counts += torch.bincount(bins, minlength=BINS)
    return counts.cpu().numpy()
