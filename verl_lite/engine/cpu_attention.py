"""Attention on a CPU that reads a prompt's keys once for all its responses.

Each block of keys meets all the queries that see it in one call of torch's flash kernel, and the results are merged by
their log-sum-exp. Only torch's private operators return that, so `choose_kernel` checks this before it is used.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from verl_lite.engine.segments import Segments

# The kernel computes whole tiles of 512 keys, hidden ones too. From this length on, halving a run pays.
WORTH_HALVING = 256


class BlockAttention(torch.autograd.Function):
    """Queries are [KV head, its query heads, tokens, head size]. Keys and values have 1 in the second place."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> Tensor:
        output = torch.empty_like(query, dtype=torch.float32)
        log_sum = output.new_empty(query.shape[:-1])
        for own, later in _blocks(segments):
            part, its_log_sum = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default(
                *_inputs(query, key, value, own, later), is_causal=True, scale=scale
            )
            size = own.stop - own.start
            output[:, :, own], log_sum[:, :, own] = part[:, :, :size], its_log_sum[:, :, :size]
            if later.start < later.stop:
                so_far, added = log_sum[:, :, later], its_log_sum[:, :, size:]
                output[:, :, later].lerp_(part[:, :, size:].float(), (added - so_far).sigmoid_()[..., None])
                log_sum[:, :, later] = torch.logaddexp(so_far, added)
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, log_sum)
        ctx.segments, ctx.scale = segments, scale
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and log-sum-exp, the kernel returns one block's share of each gradient."""
        query, key, value, output, log_sum = ctx.saved_tensors
        of_query, of_key, of_value = (torch.empty_like(query, dtype=torch.float32) for _ in range(3))
        for own, later in _blocks(ctx.segments):
            incoming, *merged = (tensor[:, :, own.start : later.stop] for tensor in (gradients[0], output, log_sum))
            backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
            share, of_key[:, :, own], of_value[:, :, own] = backward(
                incoming, *_inputs(query, key, value, own, later), *merged, 0.0, True, scale=ctx.scale
            )
            size = own.stop - own.start
            of_query[:, :, own] = share[:, :, :size]
            of_query[:, :, later].add_(share[:, :, size:])
        return of_query, of_key.sum(1, keepdim=True), of_value.sum(1, keepdim=True), None, None


def _blocks(segments: Segments) -> Iterator[tuple[slice, slice]]:
    """A block's tokens, and the later ones that see it. The last block comes first, so those have a result already."""
    seen_until = {prefix: run.stop for prefix, run in zip(segments.prefixes, segments.runs, strict=True)}
    for run in reversed(segments.runs):
        half = len(run) // 2
        for block in (run[half:], run[:half]) if len(run) >= WORTH_HALVING else (run,):
            yield slice(block.start, block.stop), slice(block.stop, seen_until.get(run, run.stop))


def _inputs(query: Tensor, key: Tensor, value: Tensor, own: slice, later: slice) -> list[Tensor]:
    """Each query head gets its own view of the keys, or the backward pass would have one thread for each KV head."""
    views = [tensor[:, :, own].expand(-1, query.shape[1], -1, -1) for tensor in (key, value)]
    return [query[:, :, own.start : later.stop], *views]
