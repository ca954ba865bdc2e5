"""Ulysses sequence parallelism: ranks hold a slice of the tokens, except in attention, where they hold some heads."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_lite.devices.meshes import meshes


class SequenceGroup:
    """`size` neighbouring ranks that work on the same tokens. With size 1, nothing is sent."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.index = 0  # This rank's place in the group.
        self.process_group: dist.ProcessGroup | None = None
        if size > 1:
            self.index = dist.get_rank() % size
            self.process_group = meshes.neighbours(size)

    def split_heads(self, *tensors: Tensor) -> list[Tensor]:
        """[my tokens, all heads, d] -> [all tokens, my heads, d]. Too few KV heads are repeated.

        The tensors travel in one collective, so that no compiler can give ranks different orders of them.
        """
        if self.size == 1:
            return list(tensors)
        outgoing = [self._by_destination(tensor) for tensor in tensors]
        widths = [tensor.shape[2] for tensor in outgoing]
        received = _all_to_all(torch.cat(outgoing, 2).contiguous())
        parts = received.flatten(0, 1).split(widths, 1)
        head_sizes = [tensor.shape[2] for tensor in tensors]
        return [part.unflatten(1, (-1, head_size)) for part, head_size in zip(parts, head_sizes, strict=True)]

    def _by_destination(self, tensor: Tensor) -> Tensor:
        """[my tokens, all heads, d] -> [rank, my tokens, that rank's heads * d]."""
        heads = tensor.shape[1]
        if heads < self.size:
            tensor = tensor.repeat_interleave(self.size // heads, 1)
        return tensor.flatten(1).unflatten(1, (self.size, -1)).transpose(0, 1)

    def split_tokens(self, tensor: Tensor) -> Tensor:
        """[all tokens, my heads, d] -> [my tokens, all heads, d]."""
        if self.size == 1:
            return tensor
        received = _all_to_all(tensor.unflatten(0, (self.size, -1)).contiguous())
        return received.transpose(0, 1).flatten(1, 2)

    def assemble(self, mine: Tensor, indices: Tensor, total: int) -> Tensor:
        """Give each rank all `total` values, of which this rank's go at `indices`.

        The gradient reaches only a rank's own values, so the group counts each value once.
        """
        local = mine.new_zeros(total, *mine.shape[1:]).index_copy(0, indices, mine)
        if self.size == 1:
            return local
        summed = local.detach().clone()
        dist.all_reduce(summed, group=self.process_group)
        zero_with_gradient = local - local.detach()
        return summed + zero_with_gradient

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """For a trial that may fail on one rank alone: each all-to-all returns what it was given."""
        process_group = self.process_group
        self.process_group = None
        try:
            yield
        finally:
            self.process_group = process_group


@cache
def sequence_group(size: int) -> SequenceGroup:
    """Roles with the same size share one group, which the all-to-all finds by that size."""
    return SequenceGroup(size)


@torch.library.custom_op("verl_lite::all_to_all", mutates_args=())
def _all_to_all(tensor: Tensor) -> Tensor:
    """Row i goes to the group's rank i. torch's own operator would pass by the watchdog once it is compiled."""
    group = sequence_group(len(tensor)).process_group
    if group is None:
        return tensor.clone()
    received = torch.empty_like(tensor)
    dist.all_to_all_single(received, tensor, group=group)
    return received


def _send_back(_: Any, gradient: Tensor) -> Tensor:
    return _all_to_all(gradient.contiguous())


_all_to_all.register_autograd(_send_back)
_all_to_all.register_fake(lambda tensor: torch.empty_like(tensor))
