"""Flash attention over a packed row, in which a run reads its prefixes' keys where they lie.

The libraries' kernels know only separate sequences, and would need a copy of those keys for each run.
Tensors are contiguous [tokens, heads, head size]. A program takes one query head and one block of a tile; the tiles,
paths and positions are those of `attention.segments.Segments`.

Each kernel has two loops. One has no mask, and takes the blocks in which every query sees every key.
"""

from typing import Any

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
    warps_for,
)

# One build then serves the trial at load and every layer.
UNSPECIALIZED = ("heads", "group", "window", "tile_length")


@triton.jit
def _my_block(tiles: tl.tensor, tile_length: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The block's first token, its run's start and stop, its path's start and length, and the end of its readers."""
    blocks = tile_length // BLOCK
    tile = tiles + tl.program_id(0) // blocks * 6
    first = tl.load(tile) + tl.program_id(0) % blocks * BLOCK
    return first, tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3), tl.load(tile + 4), tl.load(tile + 5)


@triton.jit
def _mask(scores: tl.tensor, query: tl.tensor, key: tl.tensor, window: tl.tensor, CHUNKED: tl.constexpr) -> tl.tensor:
    """`query` and `key` are positions. A chunk lies within the window of its length, so the loops serve both."""
    oldest = query - query % window if CHUNKED else query - window + 1
    return tl.where((key <= query) & (key >= oldest), scores, -float("inf"))


@triton.jit
def _key_rows(path: tl.tensor, path_length: tl.tensor, shift: tl.tensor, position: tl.tensor) -> tl.tensor:
    """Where the keys at these positions stand in the row."""
    is_in_path = position < path_length
    return tl.where(is_in_path, tl.load(path + position, is_in_path, 0), position + shift)


@triton.jit
def _key_loops(first: tl.tensor, end: tl.tensor, window: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """For the queries at the positions from `first` to `end`: their oldest key, and where the mask begins."""
    oldest = tl.maximum(first - window + 1, 0)
    return oldest, tl.where(end <= window, first // BLOCK * BLOCK, oldest)


@triton.jit
def _grad_scores(
    scores: tl.tensor, weights: tl.tensor, centred: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr
) -> tl.tensor:
    """The gradient of the raw products. `centred` is the weights' gradient, less its weighted mean."""
    grad = weights * centred * scale
    if SOFTCAP > 0:
        grad *= 1 - (scores / SOFTCAP) * (scores / SOFTCAP)
    return grad


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _forward(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, outputs: tl.tensor, log_sums: tl.tensor, paths: tl.tensor,
    tiles: tl.tensor, scale: tl.tensor, window: tl.tensor, heads: tl.tensor, group: tl.tensor, tile_length: tl.tensor,
    SOFTCAP: tl.constexpr, CHUNKED: tl.constexpr, SIZE: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    first, start, stop, path_start, path_length, _ = _my_block(tiles, tile_length, BLOCK)
    if first >= stop:
        return
    head, token, shift = tl.program_id(1), first + tl.arange(0, BLOCK), start - path_length
    query = load_rows(queries, token * heads + head, token < stop, SIZE, PAD)
    peak, total = tl.full([BLOCK], LOWEST, tl.float32), tl.zeros([BLOCK], tl.float32)
    output = tl.zeros([BLOCK, PAD], tl.float32)
    end = tl.minimum(first + BLOCK, stop) - shift
    oldest, masked_from = _key_loops(first - shift, end, window, BLOCK)
    for MASKED in tl.static_range(2):
        for at in range(masked_from if MASKED else oldest, end if MASKED else masked_from, BLOCK):
            position = at + tl.arange(0, BLOCK)
            rows = _key_rows(paths + path_start, path_length, shift, position) * (heads // group) + head // group
            scores = scaled_scores(query, load_rows(keys, rows, position < end, SIZE, PAD), scale, SOFTCAP)
            if MASKED:
                scores = _mask(scores, (token - shift)[:, None], position[None, :], window, CHUNKED)
            value = load_rows(values, rows, position < end, SIZE, PAD)
            peak, total, output = add_block(scores, value, peak, total, output)
    total = tl.where(token < stop, total, 1.0)
    store_rows(outputs, token * heads + head, token < stop, output / total[:, None], SIZE)
    tl.store(log_sums + token * heads + head, peak + tl.log(total), token < stop)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _backward_queries(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, outputs: tl.tensor, log_sums: tl.tensor,
    grad_outputs: tl.tensor, means: tl.tensor, grad_queries: tl.tensor, paths: tl.tensor, tiles: tl.tensor,
    scale: tl.tensor, window: tl.tensor, heads: tl.tensor, group: tl.tensor, tile_length: tl.tensor,
    SOFTCAP: tl.constexpr, CHUNKED: tl.constexpr, SIZE: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """It also writes `means`, each query's weighted mean of the weights' gradient, for `_backward_keys`."""
    first, start, stop, path_start, path_length, _ = _my_block(tiles, tile_length, BLOCK)
    if first >= stop:
        return
    head, token, shift = tl.program_id(1), first + tl.arange(0, BLOCK), start - path_length
    mine, present = token * heads + head, token < stop
    query, grad_output = load_rows(queries, mine, present, SIZE, PAD), load_rows(grad_outputs, mine, present, SIZE, PAD)
    mean = tl.sum(grad_output.to(tl.float32) * load_rows(outputs, mine, present, SIZE, PAD).to(tl.float32), 1)
    tl.store(means + mine, mean, present)
    log_sum, grad_query = tl.load(log_sums + mine, present, 0.0), tl.zeros([BLOCK, PAD], tl.float32)
    end = tl.minimum(first + BLOCK, stop) - shift
    oldest, masked_from = _key_loops(first - shift, end, window, BLOCK)
    for MASKED in tl.static_range(2):
        for at in range(masked_from if MASKED else oldest, end if MASKED else masked_from, BLOCK):
            position = at + tl.arange(0, BLOCK)
            rows = _key_rows(paths + path_start, path_length, shift, position) * (heads // group) + head // group
            key = load_rows(keys, rows, position < end, SIZE, PAD)
            value = load_rows(values, rows, position < end, SIZE, PAD)
            scores = scaled_scores(query, key, scale, SOFTCAP)
            visible = scores
            if MASKED:
                visible = _mask(scores, (token - shift)[:, None], position[None, :], window, CHUNKED)
            weights = tl.exp(visible - log_sum[:, None])
            centred = tl.dot(grad_output, tl.trans(value), input_precision="ieee") - mean[:, None]
            grad_scores = _grad_scores(scores, weights, centred, scale, SOFTCAP)
            grad_query = tl.dot(grad_scores.to(key.dtype), key, grad_query, input_precision="ieee")
    store_rows(grad_queries, mine, present, grad_query, SIZE)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def _backward_keys(
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, log_sums: tl.tensor, grad_outputs: tl.tensor,
    means: tl.tensor, grad_keys: tl.tensor, grad_values: tl.tensor, positions: tl.tensor, paths: tl.tensor,
    tiles: tl.tensor, scale: tl.tensor, window: tl.tensor, heads: tl.tensor, group: tl.tensor, tile_length: tl.tensor,
    SOFTCAP: tl.constexpr, CHUNKED: tl.constexpr, SIZE: tl.constexpr, PAD: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each query head writes its own share. A prompt's few blocks would otherwise keep the whole device waiting."""
    first, start, stop, _, path_length, seen_until = _my_block(tiles, tile_length, BLOCK)
    if first >= stop:
        return
    head, token = tl.program_id(1), first + tl.arange(0, BLOCK)
    rows, present = token * (heads // group) + head // group, token < stop
    key, value = load_rows(keys, rows, present, SIZE, PAD), load_rows(values, rows, present, SIZE, PAD)
    grad_key, grad_value = tl.zeros([BLOCK, PAD], tl.float32), tl.zeros([BLOCK, PAD], tl.float32)
    end = tl.where(seen_until > stop, seen_until, tl.minimum(stop, first + BLOCK + window))
    # No reader's position is above its distance from the path's start. A reader past `end` has a gradient of 0.
    window_hides_keys = path_length + end - start > window
    masked_until = tl.where(window_hides_keys, end, first + BLOCK)
    for MASKED in tl.static_range(2):
        for at in range(first if MASKED else masked_until, masked_until if MASKED else end, BLOCK):
            reader = at + tl.arange(0, BLOCK)
            theirs, reads = reader * heads + head, reader < end
            query = load_rows(queries, theirs, reads, SIZE, PAD)
            grad_output = load_rows(grad_outputs, theirs, reads, SIZE, PAD)
            scores = scaled_scores(key, query, scale, SOFTCAP)
            visible = scores
            if MASKED:
                position = tl.load(positions + reader, reads, -1)[None, :]
                visible = _mask(scores, position, (token - start + path_length)[:, None], window, CHUNKED)
            weights = tl.exp(visible - tl.load(log_sums + theirs, reads, 0.0)[None, :])
            grad_value = tl.dot(weights.to(value.dtype), grad_output, grad_value, input_precision="ieee")
            centred = tl.dot(value, tl.trans(grad_output), input_precision="ieee")
            centred -= tl.load(means + theirs, reads, 0.0)[None, :]
            grad_scores = _grad_scores(scores, weights, centred, scale, SOFTCAP)
            grad_key = tl.dot(grad_scores.to(key.dtype), query, grad_key, input_precision="ieee")
    store_rows(grad_keys, token * heads + head, present, grad_key, SIZE)
    store_rows(grad_values, token * heads + head, present, grad_value, SIZE)


def forward(
    query: Tensor, key: Tensor, value: Tensor, tiles: Tensor, paths: Tensor, tile_length: int,
    scale: float, window: int | None, softcap: float | None, chunked: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the log-sum-exp of each query's scores."""
    output, log_sum = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
    grid, settings = _launch(query, key, tiles, paths, tile_length, scale, window, softcap, chunked)
    _forward[grid](query, key, value, output, log_sum, **settings)
    return output, log_sum


def backward(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor, positions: Tensor,
    tiles: Tensor, paths: Tensor, tile_length: int,
    scale: float, window: int | None, softcap: float | None, chunked: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    grad_query, grad_key, grad_value = (torch.empty_like(query) for _ in range(3))
    means = torch.empty_like(log_sum)
    grid, settings = _launch(query, key, tiles, paths, tile_length, scale, window, softcap, chunked)
    _backward_queries[grid](query, key, value, output, log_sum, grad_output, means, grad_query, **settings)
    _backward_keys[grid](query, key, value, log_sum, grad_output, means, grad_key, grad_value, positions, **settings)
    grad_key, grad_value = (shares.unflatten(1, (key.shape[1], -1)).sum(2) for shares in (grad_key, grad_value))
    return grad_query, grad_key, grad_value


def _launch(
    query: Tensor, key: Tensor, tiles: Tensor, paths: Tensor, tile_length: int,
    scale: float, window: int | None, softcap: float | None, chunked: bool,
) -> tuple[tuple[int, int], dict[str, Any]]:  # fmt: skip
    (_, heads, size), block = query.shape, block_length(query)
    layout = {"tiles": tiles, "paths": paths, "tile_length": tile_length}
    settings = layout | {"heads": heads, "group": heads // key.shape[1]}
    options = {"scale": scale, "window": window or NO_WINDOW, "SOFTCAP": softcap or 0.0, "CHUNKED": chunked}
    shape = {"SIZE": size, "PAD": padded(size), "BLOCK": block, "num_warps": warps_for(query), "num_stages": 2}
    return (len(tiles) // 6 * (tile_length // block), heads), settings | options | shape
