"""Faster linear layers for decoding on a CPU, where BLAS spends most of a small product rearranging the weight."""

from functools import partial

import torch
from torch import Tensor, nn

# BLAS is as fast with more rows than this, or with a smaller weight.
FEW_ROWS = 128
SMALLEST_WEIGHT = 1 << 16


def prepack(model: nn.Module) -> None:
    """Lay the weights out once for oneDNN. Its operators are private, so they are checked before they are trusted."""
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and _gains(layer.weight)]
    if not layers or not _works():
        return
    for layer in layers:
        packed = _pack(layer.weight.detach())
        vars(layer)["forward"] = partial(_forward, layer.weight, layer.bias, packed)


def unpack(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            vars(layer).pop("forward", None)


def _gains(weight: Tensor) -> bool:
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= SMALLEST_WEIGHT


def _pack(weight: Tensor) -> Tensor:
    expected_rows = 32
    return torch.ops.mkldnn._reorder_linear_weight(weight, expected_rows)


def _forward(weight: Tensor, bias: Tensor | None, packed: Tensor, inputs: Tensor) -> Tensor:
    if inputs.numel() > FEW_ROWS * inputs.shape[-1]:
        return nn.functional.linear(inputs, weight, bias)
    return torch.ops.mkldnn._linear_pointwise.default(inputs, packed, bias, "none", [], "")


def _works() -> bool:
    layer = nn.Linear(48, 24).requires_grad_(False)
    inputs = torch.randn(1, 3, 48)
    try:
        outputs = _forward(layer.weight, layer.bias, _pack(layer.weight), inputs)
        return torch.allclose(outputs, layer(inputs), atol=1e-5)
    except (AttributeError, RuntimeError):
        return False
