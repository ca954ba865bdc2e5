"""Attention in which the tokens of a picture see each other. Kernels are causal, so these rows are computed again."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from verl_lite.attention.varlen import AttentionOptions


class Block(NamedTuple):
    """The queries from `start` to `stop` are a picture. `keys` are where its sequence lies, up to its last token."""

    start: int
    stop: int
    keys: Tensor


def with_blocks(
    causal: Tensor, query: Tensor, key: Tensor, value: Tensor, blocks: list[Block], options: AttentionOptions
) -> Tensor:
    """`causal` is the kernel's output. All tensors are [tokens, heads, head size]."""
    if not blocks:
        return causal
    if options.softcap or options.chunked or options.sinks is not None:
        raise NotImplementedError("attention inside a picture has no soft cap, chunks or sinks")
    repeats = query.shape[1] // key.shape[1]
    pieces = []
    done = 0
    for start, stop, keys in blocks:
        visible = None
        if options.window and len(keys) > options.window:
            positions = torch.arange(len(keys), device=keys.device)
            visible = positions[start - stop :, None] - positions < options.window
        # SDPA takes [batch, heads, tokens, head size].
        own_query = query[start:stop].transpose(0, 1)[None]
        own_key = key[keys].repeat_interleave(repeats, 1).transpose(0, 1)[None]
        own_value = value[keys].repeat_interleave(repeats, 1).transpose(0, 1)[None]
        output = scaled_dot_product_attention(own_query, own_key, own_value, visible, scale=options.scale)
        pieces += [causal[done:start], output[0].transpose(0, 1)]
        done = stop
    return torch.cat([*pieces, causal[done:]])
