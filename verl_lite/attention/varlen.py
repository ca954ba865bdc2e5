"""Causal attention over separate sequences laid end to end, by the libraries' kernels.

Tensors are [tokens, heads, head size].
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from verl_lite.attention.segments import Sequences


@dataclass(frozen=True)
class AttentionOptions:
    """How one layer attends.

    A `chunked` window does not slide: a query sees the keys of its own chunk of that length.
    `sinks` has a score for each query head. A sink takes its share of the softmax, and adds no value.
    """

    scale: float
    window: int | None = None
    softcap: float | None = None
    chunked: bool = False
    sinks: Tensor | None = None

    def hides(self, position: Tensor, distance: Tensor) -> Tensor:
        """Whether a query at `position` does not see the key that is `distance` tokens before it."""
        reach: Tensor | float = self.window or torch.inf
        if self.window and self.chunked:
            reach = position % self.window + 1
        return (distance < 0) | (distance >= reach)


# (query, key, value, sequences, options) -> output
VarlenKernel = Callable[[Tensor, Tensor, Tensor, Sequences, AttentionOptions], Tensor]


def flash_attn(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: AttentionOptions) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    if options.chunked or options.sinks is not None:
        raise NotImplementedError("flash-attn has no chunks or sinks")
    key, value = sequences.gather_keys(key, value)
    return flash_attn_varlen_func(
        query,
        key,
        value,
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
    key, value = sequences.gather_keys(key, value)
    key, value = _repeat_kv_heads(query, key, value)  # torch 2.11 has no enable_gqa here.
    window = (options.window - 1, 0) if options.window else (-1, 0)
    output = varlen_attn(query, key, value, *sequences.varlen_arguments, scale=options.scale, window_size=window)
    assert isinstance(output, Tensor)
    return output


def sdpa(query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, options: AttentionOptions) -> Tensor:
    """One call for each sequence. SDPA serves every device and option, so the other kernels are checked against it."""
    key, value = sequences.gather_keys(key, value)
    if options.softcap or query.is_cuda:  # On CUDA, the kernel that takes a mask does not group heads.
        key, value = _repeat_kv_heads(query, key, value)
    queries = query.split(sequences.query_lengths)
    keys = key.split(sequences.key_lengths)
    values = value.split(sequences.key_lengths)
    outputs = [_attend_one_sequence(q, k, v, options) for q, k, v in zip(queries, keys, values, strict=True)]
    return torch.cat(outputs)


def _attend_one_sequence(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
    value_size = value.shape[-1]
    visible = _visibility_mask(len(query), len(key), options, query.device)
    # SDPA takes [batch, heads, tokens, head size].
    query = query.transpose(0, 1)[None]
    key = key.transpose(0, 1)[None]
    value = value.transpose(0, 1)[None]

    if options.sinks is not None:
        assert visible is not None
        query, key, value = _with_a_sink_key(query, key, value, options.sinks / options.scale)
        visible = pad(visible, (1, 0), value=True)

    if options.softcap:  # SDPA has no soft cap.
        assert visible is not None
        scores = soft_cap(query @ key.mT * options.scale, options.softcap)
        scores = scores.masked_fill(~visible, -torch.inf)
        output = scores.softmax(-1, dtype=torch.float32).to(value.dtype) @ value
    else:
        grouped = query.shape[1] != key.shape[1]
        output = scaled_dot_product_attention(
            query, key, value, visible, is_causal=visible is None, scale=options.scale, enable_gqa=grouped
        )
    return output[0, ..., :value_size].transpose(0, 1)


def _visibility_mask(queries: int, keys: int, options: AttentionOptions, device: torch.device) -> Tensor | None:
    """[query, key]: whether the query sees the key. None means that SDPA's own causal mask serves."""
    windowed = options.window is not None and keys > options.window
    needs_mask = windowed or queries != keys or options.softcap or options.sinks is not None
    if not needs_mask:
        return None
    key_positions = torch.arange(keys, dtype=torch.int32, device=device)
    query_positions = key_positions[-queries:, None]
    return ~options.hides(query_positions, query_positions - key_positions)


def _with_a_sink_key(query: Tensor, key: Tensor, value: Tensor, products: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Add a first key whose product with each query is its head's entry in `products`, and whose value is 0.

    The key meets the queries only in added features, so that the fused kernels still serve.
    """
    added = 8  # The fused kernels' head sizes are multiples of this.
    shares = (products / added).to(query.dtype)
    shares = shares[:, None, None].expand(*query.shape[:-1], added)
    key = pad(key, (0, added, 1, 0))
    value = pad(value, (0, added, 1, 0))
    key[:, :, 0, -added:] = 1
    return torch.cat([query, shares], -1), key, value


def soft_cap(scores: Tensor, cap: float | None) -> Tensor:
    if not cap:
        return scores
    return (scores / cap).tanh() * cap


def _repeat_kv_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    repeats = query.shape[1] // key.shape[1]
    return key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
