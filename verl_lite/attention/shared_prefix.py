"""Attention that reads a prefix's keys once for all that goes on from it. Tensors are [tokens, heads, head size].

Both kernels go through one custom operator, so that torch.compile does not look inside them.
"""

from typing import Any

import torch
from torch import Tensor

from verl_lite.attention import cpu
from verl_lite.attention.segments import TILE, Segments
from verl_lite.attention.varlen import AttentionOptions, sdpa


def triton_flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    return _attend(query, key, value, segments, options, triton=True)


def cpu_flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    """torch's flash kernel for CPUs has no soft cap and no window, so SDPA serves where either matters."""
    window_hides_keys = options.window and max(segments.key_lengths) > options.window
    if options.softcap or window_hides_keys:
        return sdpa(query, key, value, segments, options)
    return _attend(query, key, value, segments, options, triton=False)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions, triton: bool
) -> Tensor:
    """An operator takes only tensors and numbers, so the segments and options are taken apart."""
    output, _ = _forward(
        query.contiguous(),
        key.contiguous(),
        value.contiguous(),
        segments.positions,
        segments.tiles,
        segments.paths,
        options.sinks,
        options.scale,
        options.window,
        options.softcap,
        options.chunked,
        triton,
    )
    return output


@torch.library.custom_op("verl_lite::packed_attention", mutates_args=())
def _forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    positions: Tensor,
    tiles: Tensor,
    paths: Tensor,
    sinks: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    chunked: bool,
    triton: bool,
) -> tuple[Tensor, Tensor]:
    """The output, and the log-sum-exp of each query's scores."""
    if triton:
        from verl_lite.triton_kernels import packed_attention

        output, log_sum = packed_attention.forward(
            query, key, value, tiles, paths, TILE, scale, window, softcap, chunked
        )
    else:
        output, log_sum = cpu.forward(query, key, value, tiles, scale)
    if sinks is None:
        return output, log_sum
    # A sink is one more key, whose value is 0. Once these results include it, the kernels' gradients do too.
    share_of_real_keys = (log_sum - sinks).sigmoid()
    output.mul_(share_of_real_keys[..., None])
    return output, torch.logaddexp(log_sum, sinks.float())


@torch.library.custom_op("verl_lite::packed_attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    output: Tensor,
    log_sum: Tensor,
    positions: Tensor,
    tiles: Tensor,
    paths: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    chunked: bool,
    triton: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the query, key and value."""
    if triton:
        from verl_lite.triton_kernels import packed_attention

        return packed_attention.backward(
            grad_output,
            query,
            key,
            value,
            output,
            log_sum,
            positions,
            tiles,
            paths,
            TILE,
            scale,
            window,
            softcap,
            chunked,
        )
    return cpu.backward(grad_output, query, key, value, output, log_sum, tiles, scale)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    query, key, value, positions, tiles, paths, sinks, *settings = inputs
    attended, log_sum = output
    ctx.save_for_backward(query, key, value, attended, log_sum, positions, tiles, paths, sinks)
    ctx.settings = settings


def _differentiate(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    """A gradient, or None, for each input of `_forward`."""
    query, key, value, output, log_sum, positions, tiles, paths, sinks = ctx.saved_tensors
    grad_sinks = None
    if sinks is not None:
        share_of_sink = (sinks - log_sum).exp()
        along_output = (grad_output.float() * output).sum(-1)
        grad_sinks = -(share_of_sink * along_output).sum(0).to(sinks.dtype)
    grad_query, grad_key, grad_value = _backward(
        grad_output.contiguous(), query, key, value, output, log_sum, positions, tiles, paths, *ctx.settings
    )
    for_settings = [None] * len(ctx.settings)
    return grad_query, grad_key, grad_value, None, None, None, grad_sinks, *for_settings


def _forward_shapes(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)


def _backward_shapes(grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)


_forward.register_autograd(_differentiate, setup_context=_save_for_backward)
_forward.register_fake(_forward_shapes)
_backward.register_fake(_backward_shapes)
