"""Copies from the host to a worker's device."""

import numpy as np
import torch
from torch import Tensor


def to_device(array: np.ndarray | list[int], device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """A copy, made without waiting for the device."""
    return torch.tensor(array, dtype=dtype).to(device, non_blocking=True)
