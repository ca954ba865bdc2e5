"""Ulysses sequence parallelism: ranks hold a slice of the tokens, except in attention, where they hold some heads."""

from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class SequenceGroup:
    """`size` neighbouring ranks that work on the same tokens. With size 1, every method returns its input."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.index = dist.get_rank() % size if size > 1 else 0
        self._group = dist.new_subgroups(size)[0] if size > 1 else None

    def split_heads(self, tensor: Tensor) -> Tensor:
        """[my tokens, all heads, d] -> [all tokens, my heads, d]. Too few KV heads are repeated."""
        if self.size == 1:
            return tensor
        if tensor.shape[1] < self.size:
            tensor = tensor.repeat_interleave(self.size // tensor.shape[1], 1)
        return _AllToAll.apply(tensor.unflatten(1, (self.size, -1)).transpose(0, 1), self._group).flatten(0, 1)

    def split_tokens(self, tensor: Tensor) -> Tensor:
        """The way back."""
        if self.size == 1:
            return tensor
        return _AllToAll.apply(tensor.unflatten(0, (self.size, -1)), self._group).transpose(0, 1).flatten(1, 2)

    def assemble(self, mine: Tensor, places: Tensor, total: int) -> Tensor:
        """All ranks' values on each rank. The gradient reaches a rank's own only, so the group counts each once."""
        if self.size == 1:
            return mine
        local = mine.new_zeros(total).index_copy(0, places, mine)
        whole = local.detach().clone()
        dist.all_reduce(whole, group=self._group)
        return whole + (local - local.detach())


@cache
def sequence_group(size: int) -> SequenceGroup:
    """Roles with the same size share a process group. Every rank must ask in the same order."""
    return SequenceGroup(size)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: Any) -> Tensor:
        ctx.group, tensor = group, tensor.contiguous()
        received = torch.empty_like(tensor)
        dist.all_to_all_single(received, tensor, group=group)
        return received

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _AllToAll.apply(gradients[0], ctx.group), None
