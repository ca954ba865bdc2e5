"""Attention on a CPU that reads a prefix's keys once for all that goes on from it.

Each block of keys meets all the queries that see it in one call of torch's flash kernel, and the results are merged by
their log-sum-exp. Only torch's private operators return that, so `choose_kernel` checks this before it is used.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from verl_lite.attention.segments import readers_of_runs

# The kernel computes whole tiles of 512 keys, hidden ones too. From this length on, halving a run pays.
WORTH_HALVING = 256


def forward(query: Tensor, key: Tensor, value: Tensor, tiles: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
    kv_heads = key.shape[1]
    all_outputs = torch.empty_like(query, dtype=torch.float32)
    all_log_sums = query.new_empty(query.shape[:2], dtype=torch.float32)
    query, key, value = _by_kv_head(kv_heads, query, key, value)
    output, log_sum = _by_kv_head(kv_heads, all_outputs, all_log_sums)

    for own, later in _blocks(tiles):
        inputs = _block_inputs(query, key, value, own, later)
        block_output, block_log_sum = flash(*inputs, is_causal=True, scale=scale)
        size = own.stop - own.start
        output[:, :, own] = block_output[:, :, :size]
        log_sum[:, :, own] = block_log_sum[:, :, :size]
        if later.start < later.stop:
            old_log_sum = log_sum[:, :, later]
            new_log_sum = block_log_sum[:, :, size:]
            new_share = (new_log_sum - old_log_sum).sigmoid_()
            output[:, :, later].lerp_(block_output[:, :, size:].float(), new_share[..., None])
            log_sum[:, :, later] = torch.logaddexp(old_log_sum, new_log_sum)
    return all_outputs.to(query.dtype), all_log_sums


def backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    tiles: Tensor,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """Given the merged output and log-sum-exp, the kernel returns one block's share of each gradient."""
    flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    kv_heads = key.shape[1]
    # Keys and values get a gradient from each query head, and those are summed at the end.
    all_grad_queries = torch.empty_like(query, dtype=torch.float32)
    all_grad_keys = torch.empty_like(query, dtype=torch.float32)
    all_grad_values = torch.empty_like(query, dtype=torch.float32)
    query, key, value = _by_kv_head(kv_heads, query, key, value)
    grad_query, grad_key, grad_value = _by_kv_head(kv_heads, all_grad_queries, all_grad_keys, all_grad_values)
    grad_output, output, log_sum = _by_kv_head(kv_heads, grad_output, output, log_sum)

    for own, later in _blocks(tiles):
        readers = slice(own.start, later.stop)
        block_grad_query, grad_key[:, :, own], grad_value[:, :, own] = flash_backward(
            grad_output[:, :, readers],
            *_block_inputs(query, key, value, own, later),
            output[:, :, readers],
            log_sum[:, :, readers],
            dropout_p=0.0,
            is_causal=True,
            scale=scale,
        )
        size = own.stop - own.start
        grad_query[:, :, own] = block_grad_query[:, :, :size]
        grad_query[:, :, later].add_(block_grad_query[:, :, size:])
    return (
        all_grad_queries.to(query.dtype),
        _sum_over_query_heads(all_grad_keys, kv_heads).to(query.dtype),
        _sum_over_query_heads(all_grad_values, kv_heads).to(query.dtype),
    )


def _by_kv_head(kv_heads: int, *tensors: Tensor) -> list[Tensor]:
    """Views as [KV head, its query heads, tokens, ...]. Keys and values have 1 in the second place."""
    return [tensor.unflatten(1, (kv_heads, -1)).movedim(0, 2) for tensor in tensors]


def _sum_over_query_heads(gradient: Tensor, kv_heads: int) -> Tensor:
    return gradient.unflatten(1, (kv_heads, -1)).sum(2)


def _blocks(tiles: Tensor) -> Iterator[tuple[slice, slice]]:
    """A block's own tokens, and the later tokens that see it.

    The last block comes first, so a block's later tokens already have a result to merge with.
    """
    for run, seen_until in reversed(readers_of_runs(tiles)):
        blocks = [run]
        if len(run) >= WORTH_HALVING:
            half = len(run) // 2
            blocks = [run[half:], run[:half]]
        for block in blocks:
            yield slice(block.start, block.stop), slice(block.stop, seen_until)


def _block_inputs(query: Tensor, key: Tensor, value: Tensor, own: slice, later: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Each query head gets its own view of the keys, or the backward pass would have one thread for each KV head."""
    query_heads = query.shape[1]
    return (
        query[:, :, own.start : later.stop],
        key[:, :, own].expand(-1, query_heads, -1, -1),
        value[:, :, own].expand(-1, query_heads, -1, -1),
    )
