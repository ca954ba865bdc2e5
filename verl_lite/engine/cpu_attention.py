"""Attention on a CPU that reads a prompt's keys once for all its responses.

Each block of keys meets all the queries that see it in one call of torch's flash kernel, and the results are merged by
their log-sum-exp. Only torch's private operators return that, so `choose_kernel` checks this before it is used.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from verl_lite.engine.segments import Segments

# The kernel computes whole tiles of 512 keys, hidden ones too. From this length on, halving a run pays.
WORTH_HALVING = 256


def forward(query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    results = torch.empty_like(query, dtype=torch.float32), query.new_empty(query.shape[:2], dtype=torch.float32)
    query, key, value, output, log_sum = _by_kv_head(key.shape[1], query, key, value, *results)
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
    return results[0].to(query.dtype), results[1]


def backward(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor,
    segments: Segments, scale: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """Given the merged output and log-sum-exp, the kernel returns one block's share of each gradient."""
    kv_heads, results = key.shape[1], [torch.empty_like(query, dtype=torch.float32) for _ in range(3)]
    query, key, value, grad_query, grad_key, grad_value = _by_kv_head(kv_heads, query, key, value, *results)
    by_query = _by_kv_head(kv_heads, grad_output, output, log_sum)
    for own, later in _blocks(segments):
        incoming, *merged = (tensor[:, :, own.start : later.stop] for tensor in by_query)
        kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
        share, grad_key[:, :, own], grad_value[:, :, own] = kernel(
            incoming, *_inputs(query, key, value, own, later), *merged, 0.0, True, scale=scale
        )
        size = own.stop - own.start
        grad_query[:, :, own] = share[:, :, :size]
        grad_query[:, :, later].add_(share[:, :, size:])
    grad_key, grad_value = (shares.unflatten(1, (kv_heads, -1)).sum(2).to(query.dtype) for shares in results[1:])
    return results[0].to(query.dtype), grad_key, grad_value


def _by_kv_head(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    """Views as [KV head, its query heads, tokens, ...]. Keys and values have 1 in the second place."""
    return [tensor.unflatten(1, (kv_heads, -1)).movedim(0, 2) for tensor in tensors]


def _blocks(segments: Segments) -> Iterator[tuple[slice, slice]]:
    """A block's tokens, and the later ones that see it. The last block comes first, so those have a result already."""
    for run, seen_until in zip(reversed(segments.runs), reversed(segments.seen_until), strict=True):
        half = len(run) // 2
        for block in (run[half:], run[:half]) if len(run) >= WORTH_HALVING else (run,):
            yield slice(block.start, block.stop), slice(block.stop, seen_until)


def _inputs(query: Tensor, key: Tensor, value: Tensor, own: slice, later: slice) -> list[Tensor]:
    """Each query head gets its own view of the keys, or the backward pass would have one thread for each KV head."""
    views = [tensor[:, :, own].expand(-1, query.shape[1], -1, -1) for tensor in (key, value)]
    return [query[:, :, own.start : later.stop], *views]
