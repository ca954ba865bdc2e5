"""Chooses the attention kernel for a packed row. Tensors are [tokens, heads, head size].

`triton_flash` and `cpu_flash` read a prompt's keys once for all its responses. They are one operator to torch.compile.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from verl_lite.engine import cpu_attention
from verl_lite.engine.fast_path import FastPath, is_machine_fault, relative_gap
from verl_lite.engine.segments import TILE, Segments
from verl_lite.engine.traits import AttentionTraits
from verl_lite.engine.varlen import AttentionOptions, VarlenKernel, flash_attn, sdpa, torch_varlen

Kernel = Callable[[Tensor, Tensor, Tensor, Segments, AttentionOptions], Tensor]
LARGEST_GAP = 0.03
NO_TRITON = "trainer.use_triton=false"


def triton_flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    return _shared_prefix_attention(query, key, value, segments, options, triton=True)


def cpu_flash(query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions) -> Tensor:
    if options.softcap or (options.window and max(segments.key_lengths) > options.window):
        return sdpa(query, key, value, segments, options)
    return _shared_prefix_attention(query, key, value, segments, options, triton=False)


def choose_kernel(
    device: torch.device, dtype: torch.dtype, traits: AttentionTraits, use_triton: bool = False
) -> Kernel:
    """The fastest kernel that runs here and agrees with SDPA."""
    trial = (device, dtype, traits)
    triton = FastPath("The Triton kernel for attention in training", use_triton, NO_TRITON)
    if triton.check(lambda: gap_to_sdpa(triton_flash, *trial), LARGEST_GAP):
        return triton_flash
    return cpu_flash if device.type == "cpu" and _works(cpu_flash, *trial) else choose_varlen_kernel(*trial)


def choose_varlen_kernel(device: torch.device, dtype: torch.dtype, traits: AttentionTraits) -> VarlenKernel:
    fused = (flash_attn, torch_varlen) if device.type == "cuda" else ()
    return next((kernel for kernel in fused if _works(kernel, device, dtype, traits)), sdpa)


def _works(kernel: Kernel, *trial: Any) -> bool:
    try:
        return gap_to_sdpa(kernel, *trial) < LARGEST_GAP
    except Exception as error:  # It is not installed, or not built for this device, precision or head size.
        if is_machine_fault(error):
            raise
        return False


@torch.inference_mode(False)
@torch.enable_grad()
def gap_to_sdpa(kernel: Kernel, device: torch.device, dtype: torch.dtype, traits: AttentionTraits) -> float:
    """The largest relative error of outputs and gradients, on a shared prompt, with and without a window."""
    segments = Segments([TILE + 9, 5, 3], device, [range(0), range(TILE + 9), range(TILE + 9)])
    generator = torch.Generator().manual_seed(0)
    shapes = [(len(segments.positions), heads, traits.head_size) for heads in (4, 2, 2)]
    inputs = [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]
    gaps = []
    for options in traits.trial_options(4, device, dtype):
        outputs = [candidate(inputs[0], inputs[1], inputs[2], segments, options) for candidate in (kernel, sdpa)]
        ours, expected = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in outputs)
        gaps += [relative_gap([one], [other]) for one, other in zip(ours, expected, strict=True)]
    return torch.tensor(gaps).max().item()


def _shared_prefix_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, options: AttentionOptions, triton: bool
) -> Tensor:
    tensors = (query.contiguous(), key.contiguous(), value.contiguous(), segments.positions, segments.tiles)
    return _forward(*tensors, options.sinks, options.scale, options.window, options.softcap, options.chunked, triton)[0]


@torch.library.custom_op("verl_lite::packed_attention", mutates_args=())
def _forward(
    query: Tensor, key: Tensor, value: Tensor, positions: Tensor, tiles: Tensor, sinks: Tensor | None,
    scale: float, window: int | None, softcap: float | None, chunked: bool, triton: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """A sink is one more key, whose value is 0. Once the results include it, the kernels' gradients do too."""
    if triton:
        from verl_lite.triton_kernels import packed_attention

        output, log_sum = packed_attention.forward(query, key, value, tiles, TILE, scale, window, softcap, chunked)
    else:
        output, log_sum = cpu_attention.forward(query, key, value, Segments.from_tiles(tiles), scale)
    if sinks is None:
        return output, log_sum
    return output.mul_((log_sum - sinks).sigmoid()[..., None]), torch.logaddexp(log_sum, sinks.float())


@torch.library.custom_op("verl_lite::packed_attention_backward", mutates_args=())
def _backward(
    grad_output: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sum: Tensor, positions: Tensor,
    tiles: Tensor, scale: float, window: int | None, softcap: float | None, chunked: bool, triton: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    tensors = (grad_output, query, key, value, output, log_sum)
    if triton:
        from verl_lite.triton_kernels import packed_attention

        return packed_attention.backward(*tensors, positions, tiles, TILE, scale, window, softcap, chunked)
    return cpu_attention.backward(*tensors, Segments.from_tiles(tiles), scale)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:3], *output, *inputs[3:6])
    ctx.options = inputs[6:]


def _differentiate(ctx: Any, grad_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (*tensors, sinks), grad_sinks = ctx.saved_tensors, None
    if sinks is not None:
        output, log_sum = tensors[3:5]
        grad_sinks = -((sinks - log_sum).exp() * (grad_output.float() * output).sum(-1)).sum(0).to(sinks.dtype)
    return *_backward(grad_output.contiguous(), *tensors, *ctx.options), None, None, grad_sinks, *[None] * 5


_forward.register_autograd(_differentiate, setup_context=_save_for_backward)
_forward.register_fake(
    lambda query, *_: (torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32))
)
_backward.register_fake(lambda _, *inputs: tuple(torch.empty_like(tensor) for tensor in inputs[:3]))
