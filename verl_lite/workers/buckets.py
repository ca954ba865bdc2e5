"""A model's tensors as one stream of bytes, cut into buckets of one size. A tensor may span several."""

from collections.abc import Callable, Iterator
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from verl_lite.models.weights import Weights


class TensorSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


def describe_tensors(weights: Weights) -> list[TensorSpec]:
    return [TensorSpec(name, tuple(tensor.shape), tensor.dtype) for name, tensor in weights]


class Buckets:
    """Both sides know the tensors' order, shapes and types, so only their bytes travel.

    for bucket in buckets.pack(weights): send(bucket)
    weights = buckets.unpack(receive)
    """

    def __init__(self, specs: list[TensorSpec], bucket_bytes: int, device: torch.device) -> None:
        self._specs, self._device = specs, device
        self._total = sum(prod(spec.shape) * spec.dtype.itemsize for spec in specs)
        self._size = max(1, min(bucket_bytes, self._total))

    def pack(self, weights: Weights) -> Iterator[Tensor]:
        """Each bucket reuses the memory of the one before it."""
        bucket, filled = torch.empty(self._size, dtype=torch.uint8, device=self._device), 0
        for spec, (name, tensor) in zip(self._specs, weights, strict=True):
            if spec != (name, tensor.shape, tensor.dtype):
                raise RuntimeError(f"The rollout expects {spec}, and the trainer has {name}, {tensor.shape}")
            rest = _bytes_of(tensor.contiguous())
            while count := min(len(rest), self._size - filled):
                bucket[filled : filled + count] = rest[:count]
                rest, filled = rest[count:], (filled + count) % self._size
                if not filled:
                    yield bucket
        if filled:
            yield bucket[:filled]

    def unpack(self, receive: Callable[[Tensor], None]) -> Weights:
        """`receive` fills a tensor with the next bucket."""
        bucket = torch.empty(self._size, dtype=torch.uint8, device=self._device)
        unread, to_come = bucket[:0], self._total
        for name, shape, dtype in self._specs:
            rest = _bytes_of(tensor := torch.empty(shape, dtype=dtype, device=self._device))
            while len(rest):
                if not len(unread):
                    receive(unread := bucket[:to_come])
                    to_come -= len(unread)
                count = min(len(rest), len(unread))
                rest[:count] = unread[:count]
                rest, unread = rest[count:], unread[count:]
            yield name, tensor


def _bytes_of(tensor: Tensor) -> Tensor:
    return tensor.view(-1).view(torch.uint8)
