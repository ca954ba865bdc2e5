"""Faster linear layers for decoding on a CPU, where BLAS spends most of a small product rearranging the weight."""

from functools import partial

import torch
from torch import Tensor, nn

FEW_ROWS = 128
SMALLEST_WEIGHT = 1 << 16


def prepack(model: nn.Module) -> None:
    """Lay the weights out once for oneDNN. Its operators are private, so they are checked before they are trusted."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and _gains(layer.weight)]
    if layers and _works():
        for layer in layers:
            packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 32)
            vars(layer)["forward"] = partial(_forward, layer.weight, layer.bias, packed)


def unpack(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            vars(layer).pop("forward", None)


def _gains(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_WEIGHT


def _forward(weight: Tensor, bias: Tensor | None, packed: Tensor, inputs: Tensor) -> Tensor:
    if inputs.numel() > FEW_ROWS * inputs.shape[-1]:
        return nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")


def _works() -> bool:
    layer, inputs = nn.Linear(48, 24).requires_grad_(False), torch.randn(1, 3, 48)
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight, 32)
        return torch.allclose(_forward(layer.weight, layer.bias, packed, inputs), layer(inputs), atol=1e-5)
    except (AttributeError, RuntimeError):
        return False
