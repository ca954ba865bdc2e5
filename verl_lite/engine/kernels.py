"""Causal attention over many sequences laid end to end, by the best kernel that this device has.

Tensors are [tokens, heads, head size].
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from verl_lite.engine.cpu_attention import BlockAttention
from verl_lite.engine.segments import Segments


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None = None
    softcap: float | None = None


Kernel = Callable[[Tensor, Tensor, Tensor, Segments, AttentionOptions], Tensor]


def flash_attn(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    return flash_attn_varlen_func(
        query,
        *segments.repeat_prefixes(key, value),
        *segments.varlen_arguments,
        softmax_scale=options.scale,
        causal=True,
        window_size=(options.window - 1, 0) if options.window else (-1, -1),
        softcap=options.softcap or 0.0,
    )


def torch_varlen(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if options.softcap:
        raise NotImplementedError("torch's varlen attention has no soft cap")
    key, value = _match_heads(query, *segments.repeat_prefixes(key, value))  # torch 2.11 has no enable_gqa here.
    window = (options.window - 1 if options.window else -1, 0)
    output = varlen_attn(query, key, value, *segments.varlen_arguments, scale=options.scale, window_size=window)
    assert isinstance(output, Tensor)
    return output


def cpu_flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    if options.softcap or (options.window and max(segments.key_lengths) > options.window):
        return sdpa(query, key, value, segments, options)
    by_kv_head = (tensor.unflatten(1, (key.shape[1], -1)).movedim(0, 2) for tensor in (query, key, value))
    return BlockAttention.apply(*by_kv_head, segments, options.scale).movedim(2, 0).flatten(1, 2)


def sdpa(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    key, value = segments.repeat_prefixes(key, value)
    if options.softcap or query.is_cuda:  # On CUDA, the kernel that takes a mask does not group heads.
        key, value = _match_heads(query, key, value)
    pieces = zip(
        query.split(segments.query_lengths), key.split(segments.key_lengths), value.split(segments.key_lengths),
        strict=True,
    )  # fmt: skip
    return torch.cat([_one_segment(*(t.transpose(0, 1)[None] for t in piece), options=options) for piece in pieces])


def _one_segment(*tensors: Tensor, options: AttentionOptions) -> Tensor:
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


def choose_kernel(device: torch.device, dtype: torch.dtype, head_size: int, softcap: float | None) -> Kernel:
    """The first fused kernel that runs here and agrees with SDPA, else SDPA."""
    for kernel in (flash_attn, torch_varlen) if device.type == "cuda" else (cpu_flash,):
        with contextlib.suppress(Exception):  # Not installed, or not built for this device, precision or head size.
            if gap_to_sdpa(kernel, device, dtype, head_size, softcap) < 0.03:
                return kernel
    return sdpa


def gap_to_sdpa(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int, softcap: float | None
) -> float:
    """The largest relative error of outputs and gradients, on a shared prompt, with and without a window."""
    segments = Segments([9, 5, 3], device, [range(0), range(9), range(9)])
    generator = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(17, heads, head_size, generator=generator).to(device, dtype).requires_grad_() for heads in (4, 2, 2)
    ]
    gaps = []
    for window in (None, 4):
        options = AttentionOptions(head_size**-0.5, window, softcap)
        outputs = [candidate(inputs[0], inputs[1], inputs[2], segments, options) for candidate in (kernel, sdpa)]
        ours, expected = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outputs)
        gaps += [(one - other).float().norm() / other.float().norm() for one, other in zip(ours, expected, strict=True)]
    return torch.stack(gaps).max().item()
