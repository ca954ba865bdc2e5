"""Ulysses sequence parallelism: ranks hold a slice of the tokens, except in attention, where they hold some heads."""

from collections.abc import Iterator
from contextlib import contextmanager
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
        self.process_group = dist.new_subgroups(size)[0] if size > 1 else None

    def split_heads(self, *tensors: Tensor) -> list[Tensor]:
        """[my tokens, all heads, d] -> [all tokens, my heads, d]. Too few KV heads are repeated.

        They travel in one collective, so that no compiler can give ranks different orders of them.
        """
        if self.size == 1:
            return list(tensors)
        whole = [t.repeat_interleave(self.size // t.shape[1], 1) if t.shape[1] < self.size else t for t in tensors]
        by_rank = [tensor.flatten(1).unflatten(1, (self.size, -1)).transpose(0, 1) for tensor in whole]
        received = _all_to_all(torch.cat(by_rank, 2).contiguous()).flatten(0, 1)
        parts = received.split([part.shape[2] for part in by_rank], 1)
        return [part.unflatten(1, (-1, like.shape[2])) for part, like in zip(parts, tensors, strict=True)]

    def split_tokens(self, tensor: Tensor) -> Tensor:
        """[all tokens, my heads, d] -> [my tokens, all heads, d]."""
        if self.size == 1:
            return tensor
        return _all_to_all(tensor.unflatten(0, (self.size, -1)).contiguous()).transpose(0, 1).flatten(1, 2)

    def assemble(self, mine: Tensor, places: Tensor, total: int) -> Tensor:
        """All ranks' values on each rank. The gradient reaches a rank's own only, so the group counts each once."""
        if self.size == 1:
            return mine
        local = mine.new_zeros(total, *mine.shape[1:]).index_copy(0, places, mine)
        summed = local.detach().clone()
        dist.all_reduce(summed, group=self.process_group)
        return summed + (local - local.detach())

    @contextmanager
    def disconnected(self) -> Iterator[None]:
        """For a trial that may fail on one rank alone: each all-to-all returns what it was given."""
        process_group, self.process_group = self.process_group, None
        try:
            yield
        finally:
            self.process_group = process_group


@cache
def sequence_group(size: int) -> SequenceGroup:
    """Roles with the same size share a process group. Every rank must ask in the same order."""
    return SequenceGroup(size)


@torch.library.custom_op("verl_lite::all_to_all", mutates_args=())
def _all_to_all(tensor: Tensor) -> Tensor:
    """Row i goes to the group's rank i. torch's own operator would pass by the watchdog once it is compiled."""
    if (group := sequence_group(len(tensor)).process_group) is None:
        return tensor.clone()
    received = torch.empty_like(tensor)
    dist.all_to_all_single(received, tensor, group=group)
    return received


def _send_back(_: Any, gradient: Tensor) -> Tensor:
    return _all_to_all(gradient.contiguous())


_all_to_all.register_autograd(_send_back)
_all_to_all.register_fake(lambda tensor: torch.empty_like(tensor))
