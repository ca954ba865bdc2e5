"""Faster linear layers for decoding on a CPU, where BLAS spends most of a small product rearranging the weight."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from verl_lite.devices.cpu_products import SMALLEST_WEIGHT, linear, onednn_linear

# With more rows than this, rearranging the weight is a small part of the product.
FEW_ROWS = 128
# The layers of one module that read the same input.
SIBLINGS = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def prepack(model: nn.Module) -> None:
    """Lay the weights out once for oneDNN. Its operators are private, so they are checked before they are trusted."""
    products = [layers for layers in _products(model) if _gains(layers)]
    if not products or not _works():
        return
    for layers in products:
        product = _Product(layers)
        for place, layer in enumerate(layers):
            vars(layer)["forward"] = partial(product.forward, place)


def unpack(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            vars(layer).pop("forward", None)


class _Product:
    """One product for one or more layers. The first to be called computes it, and the others take their part."""

    def __init__(self, layers: list[nn.Linear]) -> None:
        expected_rows = 32
        weight = torch.cat([layer.weight.detach() for layer in layers]) if layers[1:] else layers[0].weight.detach()
        self._layers = layers
        self._widths = [layer.out_features for layer in layers]
        self._packed = torch.ops.mkldnn._reorder_linear_weight(weight, expected_rows)
        self._bias = None if layers[0].bias is None else torch.cat([layer.bias.detach() for layer in layers])
        self._inputs: Tensor | None = None
        self._unclaimed: dict[int, Tensor] = {}

    def forward(self, place: int, inputs: Tensor) -> Tensor:
        if inputs is self._inputs and place in self._unclaimed:
            return self._unclaimed.pop(place)
        if inputs.numel() > FEW_ROWS * inputs.shape[-1]:
            return linear(inputs, self._layers[place].weight, self._layers[place].bias)
        outputs = onednn_linear(inputs, self._packed, self._bias)
        if len(self._layers) == 1:
            return outputs
        self._inputs = inputs
        # A model may view a layer's output in any shape.
        self._unclaimed = dict(enumerate(part.contiguous() for part in outputs.split(self._widths, -1)))
        return self._unclaimed.pop(place)


def _products(model: nn.Module) -> Iterator[list[nn.Linear]]:
    for module in model.modules():
        layers = {name: child for name, child in module.named_children() if type(child) is nn.Linear}
        for names in SIBLINGS:
            kinds = {(layers[name].in_features, layers[name].bias is None) for name in names if name in layers}
            if layers.keys() >= set(names) and len(kinds) == 1:
                yield [layers.pop(name) for name in names]
        yield from ([layer] for layer in layers.values())


def _gains(layers: list[nn.Linear]) -> bool:
    is_fp32_on_cpu = all(layer.weight.is_cpu and layer.weight.dtype == torch.float32 for layer in layers)
    return is_fp32_on_cpu and sum(layer.weight.numel() for layer in layers) >= SMALLEST_WEIGHT


def _works() -> bool:
    layer = nn.Linear(48, 24).requires_grad_(False)
    inputs = torch.randn(1, 3, 48)
    try:
        return torch.allclose(_Product([layer]).forward(0, inputs), layer(inputs), atol=1e-5)
    except (AttributeError, RuntimeError):
        return False
