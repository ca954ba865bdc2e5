"""Causal attention over separate sequences laid end to end, by the libraries' kernels.

Tensors are [tokens, heads, head size].
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from verl_lite.engine.segments import Sequences


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    softcap: float | None = None


VarlenKernel = Callable[[Tensor, Tensor, Tensor, Sequences, AttentionOptions], Tensor]


def flash_attn(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: AttentionOptions) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        query,
        *sequences.gather_keys(key, value),
        *sequences.varlen_arguments,
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else (-1, -1),
        softcap=options.softcap or 0.0,
    )


def torch_varlen(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: AttentionOptions) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if options.softcap:
        raise NotImplementedError("torch's varlen attention has no soft cap")
    key, value = _match_heads(query, *sequences.gather_keys(key, value))  # torch 2.11 has no enable_gqa here.
    window = (options.window - 1 if options.window else -1, 0)
    output = varlen_attn(query, key, value, *sequences.varlen_arguments, scale=options.scale, window_size=window)
    assert isinstance(output, Tensor)
    return output


def sdpa(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: AttentionOptions) -> Tensor:
    key, value = sequences.gather_keys(key, value)
    if options.softcap or query.is_cuda:  # On CUDA, the kernel that takes a mask does not group heads.
        key, value = _match_heads(query, key, value)
    pieces = zip(
        query.split(sequences.query_lengths), key.split(sequences.key_lengths), value.split(sequences.key_lengths),
        strict=True,
    )  # fmt: skip
    return torch.cat([_one_sequence(*(t.transpose(0, 1)[None] for t in piece), options=options) for piece in pieces])


def _one_sequence(*tensors: Tensor, options: AttentionOptions) -> Tensor:
    query, key, value = tensors
    queries, keys = query.shape[2], key.shape[2]
    windowed = options.window is not None and keys > options.window
    visible = None
    if windowed or queries != keys or options.softcap:
        visible = torch.ones(queries, keys, dtype=torch.bool, device=query.device).tril(keys - queries)
        visible = visible.triu(keys - queries - options.window + 1) if options.window else visible
    if options.softcap and visible is not None:
        scores = soft_cap(query @ key.mT * options.scale, options.softcap).masked_fill(~visible, -torch.inf)
        output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    else:
        grouped = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, visible, is_causal=visible is None, scale=options.scale, enable_gqa=grouped
        )
    return output[0].transpose(0, 1)


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return (scores / cap).tanh() * cap if cap else scores


def _match_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    repeats = query.shape[1] // key.shape[1]
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
