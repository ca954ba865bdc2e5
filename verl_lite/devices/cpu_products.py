"""Matrix products through oneDNN, on the CPUs where torch's own are slow.

torch multiplies fp32 matrices with MKL, which on an AMD processor leaves AVX-512 unused. oneDNN is twice as fast there.
The processor's name decides, and not a timing, so that a resumed run rounds as the first one did.
"""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

# With a smaller matrix than this, the call costs more than it saves.
SMALLEST_WEIGHT = 1 << 16


def speed_up_linear_layers(model: nn.Module) -> None:
    if not onednn_is_faster():
        return
    for layer in model.modules():
        if type(layer) is nn.Linear:
            vars(layer)["forward"] = partial(_forward_of, layer)


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`nn.functional.linear`, on any device."""
    if not _gains(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    # A view that is made inside an autograd function could not be changed in place.
    outputs = _Linear.apply(inputs.reshape(-1, inputs.shape[-1]).contiguous(), weight, bias)
    return outputs.view(*inputs.shape[:-1], -1)


def write_product(out: Tensor, left: Tensor, right: Tensor) -> None:
    """`out[:] = left @ right`, on any device."""
    if _gains(left, right):
        out.copy_(onednn_linear(left, right.T))
    else:
        torch.mm(left, right, out=out)


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, on any device."""
    if _gains(left, right):
        total.add_(onednn_linear(left, right.T))
    else:
        total.addmm_(left, right)


def onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The weight is dense, the transpose of a dense one, or prepacked. Any other gets a far slower kernel."""
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


@cache
def onednn_is_faster() -> bool:
    """The operator is private, so it is checked before it is trusted."""
    inputs = torch.linspace(-1, 1, 3 * 48, device="cpu").view(3, 48)
    weight = torch.linspace(-1, 1, 48 * 24, device="cpu").view(48, 24)
    try:
        return _is_amd_with_avx512() and torch.allclose(onednn_linear(inputs, weight.T), inputs @ weight, atol=1e-5)
    except (AttributeError, RuntimeError):
        return False


def _is_amd_with_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512" and "AMD" in torch.cpu.get_capabilities()["cpu_name"]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # The inputs serve only the weight's gradient, so a frozen layer does not keep them.
        ctx.save_for_backward(inputs if ctx.needs_input_grad[1] else None, weight)
        return onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = gradients
        inputs, weight = ctx.saved_tensors
        for_inputs, for_weight, for_bias = ctx.needs_input_grad
        grad_inputs = onednn_linear(grad_output, weight.T) if for_inputs else None
        grad_weight = onednn_linear(grad_output.T, inputs.T) if for_weight else None
        grad_bias = grad_output.sum(0) if for_bias else None
        return grad_inputs, grad_weight, grad_bias


def _forward_of(layer: nn.Linear, inputs: Tensor) -> Tensor:
    return linear(inputs, layer.weight, layer.bias)


def _gains(inputs: Tensor, weight: Tensor) -> bool:
    if torch.compiler.is_compiling() or not (weight.is_cpu and inputs.dtype == weight.dtype == torch.float32):
        return False
    is_dense = weight.is_contiguous() or weight.T.is_contiguous()
    return is_dense and inputs.numel() > 0 and weight.numel() >= SMALLEST_WEIGHT and onednn_is_faster()
