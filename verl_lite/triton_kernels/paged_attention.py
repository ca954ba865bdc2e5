"""Attention for one new token in each row, over a KV pool. It also writes that token's key and value into the pool.

The kernel reads the pool's addresses from a tensor. A CUDA graph therefore stays valid when the pool is freed for the
update and allocated again, or grows.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from verl_lite.triton_kernels.common import (
    LOWEST,
    NO_WINDOW,
    add_block,
    block_length,
    load_rows,
    padded,
    scaled_scores,
    store_rows,
)

# With fewer rows and heads than this, each row's tokens are split over several programs, to fill the device.
ENOUGH_PROGRAMS = 512
MOST_SPLITS = 16


@triton.jit(do_not_specialize=("window", "table_width"))
def _attend(
    queries: tl.tensor, new_keys: tl.tensor, new_values: tl.tensor, addresses: tl.tensor, table: tl.tensor,
    batch_slots: tl.tensor, lengths: tl.tensor, outputs: tl.tensor, log_sums: tl.tensor,
    scale: tl.tensor, window: tl.tensor, table_width: tl.tensor,
    SOFTCAP: tl.constexpr, GROUP: tl.constexpr, GROUP_PAD: tl.constexpr, SIZE: tl.constexpr, PAD: tl.constexpr,
    BLOCK: tl.constexpr, CHUNKED: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes one row, one KV head with its query heads, and one split of the row's tokens."""
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, splits = tl.num_programs(1), tl.num_programs(2)
    # Without the hint, Triton would not know that the pool is aligned, and would load it two bytes at a time.
    keys = tl.multiple_of(tl.load(addresses).to(queries.dtype), 16)
    values = tl.multiple_of(tl.load(addresses + 1).to(queries.dtype), 16)
    slots, length = table + tl.load(batch_slots + row) * table_width, tl.load(lengths + row).to(tl.int32)
    oldest = tl.maximum(length - 1, 0) // window * window if CHUNKED else tl.maximum(length - window, 0)
    share = tl.cdiv(tl.cdiv(length - oldest, splits), BLOCK) * BLOCK
    start = oldest + split * share
    stop = tl.minimum(start + share, length)

    # Only the split that holds the new token reads it, so that one writes it first.
    if (start < length) & (stop == length):
        one = tl.zeros([1], tl.int32)
        source, target = one + row * kv_heads + head, one + tl.load(slots + length - 1) * kv_heads + head
        store_rows(keys, target, one == 0, load_rows(new_keys, source, one == 0, SIZE, PAD), SIZE)
        store_rows(values, target, one == 0, load_rows(new_values, source, one == 0, SIZE, PAD), SIZE)
    tl.debug_barrier()

    member = tl.arange(0, GROUP_PAD)
    mine = (row * kv_heads + head) * GROUP + member
    query = load_rows(queries, mine, member < GROUP, SIZE, PAD)
    peak, total = tl.full([GROUP_PAD], LOWEST, tl.float32), tl.zeros([GROUP_PAD], tl.float32)
    output = tl.zeros([GROUP_PAD, PAD], tl.float32)
    for at in range(start, stop, BLOCK):
        position = at + tl.arange(0, BLOCK)
        present = position < stop
        rows = tl.load(slots + position, present, 0) * kv_heads + head
        scores = scaled_scores(query, load_rows(keys, rows, present, SIZE, PAD), scale, SOFTCAP)
        scores = tl.where(present[None, :], scores, -float("inf"))
        peak, total, output = add_block(scores, load_rows(values, rows, present, SIZE, PAD), peak, total, output)
    total = tl.where(start < stop, total, 1.0)
    store_rows(outputs, mine * splits + split, member < GROUP, output / total[:, None], SIZE)
    tl.store(log_sums + mine * splits + split, peak + tl.log(total), member < GROUP)


@triton.jit(do_not_specialize=("splits",))
def _merge(
    parts: tl.tensor, log_sums: tl.tensor, outputs: tl.tensor, splits: tl.tensor,
    SIZE: tl.constexpr, PAD: tl.constexpr, MOST: tl.constexpr,
) -> None:  # fmt: skip
    """A program takes the splits of one query head of one row."""
    mine, split = tl.program_id(0), tl.arange(0, MOST)
    log_sum = tl.load(log_sums + mine * splits + split, split < splits, -float("inf"))
    weights = tl.exp(log_sum - tl.max(log_sum, 0))
    part = load_rows(parts, mine * splits + split, split < splits, SIZE, PAD).to(tl.float32)
    output = tl.sum(part * weights[:, None], 0) / tl.sum(weights, 0)
    feature = tl.arange(0, PAD)
    tl.store(outputs + mine * SIZE + feature, output, feature < SIZE)


def attend(
    query: Tensor, key: Tensor, value: Tensor, addresses: Tensor, table: Tensor, batch_slots: Tensor, lengths: Tensor,
    scale: float, window: int | None, softcap: float | None, chunked: bool, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    """Tensors are contiguous [rows, heads, head size]. A row of length 0 writes nothing, and gets zeros."""
    (rows, heads, size), kv_heads = query.shape, key.shape[1]
    splits = max(1, min(MOST_SPLITS, ENOUGH_PROGRAMS // (rows * kv_heads)))
    output, log_sums = torch.empty_like(query), query.new_empty(rows, heads, splits, dtype=torch.float32)
    parts = output if splits == 1 else query.new_empty(rows, heads, splits, size)
    group, shape = heads // kv_heads, {"SIZE": size, "PAD": padded(size)}
    _attend[rows, kv_heads, splits](
        query, key, value, addresses, table, batch_slots, lengths, parts, log_sums, scale, window or NO_WINDOW,
        table.shape[1], softcap or 0.0, group, padded(group), BLOCK=block_length(query), CHUNKED=chunked, **shape,
        num_warps=4, num_stages=3,
    )  # fmt: skip
    if splits > 1:
        _merge[rows * heads,](parts, log_sums, output, splits, MOST=MOST_SPLITS, **shape)
    return output if sinks is None else output.mul_((log_sums.logsumexp(-1) - sinks).sigmoid()[..., None])
