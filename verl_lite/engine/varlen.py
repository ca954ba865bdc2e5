"""Causal attention over separate sequences laid end to end, by the libraries' kernels.

Tensors are [tokens, heads, head size].
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from verl_lite.engine.segments import Sequences


@dataclass(frozen=True)
class AttentionOptions:
    """A `chunked` window does not slide: a query sees the keys of its own chunk of that length.

    `sinks` has a score for each query head. It takes its share of the softmax, and adds no value.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    chunked: bool = False
    sinks: Tensor | None = None

    def hides(self, position: Tensor, distance: Tensor) -> Tensor:
        """Whether a query at `position` does not see the key that is `distance` tokens before it."""
        reach = position % self.window + 1 if self.window and self.chunked else self.window or torch.inf
        return (distance < 0) | (distance >= reach)


VarlenKernel = Callable[[Tensor, Tensor, Tensor, Sequences, AttentionOptions], Tensor]


def flash_attn(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: AttentionOptions) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    if options.chunked or options.sinks is not None:
        raise NotImplementedError("flash-attn has no chunks or sinks")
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

    if options.softcap or options.chunked or options.sinks is not None:
        raise NotImplementedError("torch's varlen attention has no soft cap, chunks or sinks")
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
    if windowed or queries != keys or options.softcap or options.sinks is not None:
        position = torch.arange(keys, dtype=torch.int32, device=query.device)
        visible = ~options.hides(position[-queries:, None], position[-queries:, None] - position)
        if options.sinks is not None:
            query, key, value = _with_a_sink_key(query, key, value, options.sinks / options.scale)
            visible = pad(visible, (1, 0), value=True)
    if options.softcap and visible is not None:
        scores = soft_cap(query @ key.mT * options.scale, options.softcap).masked_fill(~visible, -torch.inf)
        output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    else:
        grouped = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, visible, is_causal=visible is None, scale=options.scale, enable_gqa=grouped
        )
    return output[0, ..., : tensors[2].shape[-1]].transpose(0, 1)


def _with_a_sink_key(query: Tensor, key: Tensor, value: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A first key that meets each query only in added features, so that the fused kernels still serve."""
    added = 8  # Their head sizes are multiples of this.
    shares = (products / added).to(query.dtype)[:, None, None].expand(*query.shape[:-1], added)
    key, value = (pad(tensor, (0, added, 1, 0)) for tensor in (key, value))
    key[:, :, 0, -added:] = 1
    return torch.cat([query, shares], -1), key, value


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    return (scores / cap).tanh() * cap if cap else scores


def _match_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    repeats = query.shape[1] // key.shape[1]
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
