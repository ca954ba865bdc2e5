"""A model's state as it travels: its parameters and its persistent buffers, whole, and under which names."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import revert_weight_conversion

Weights = Iterable[tuple[str, Tensor]]
LANGUAGE_MODEL = re.compile(r"^(?:model\.|language_model\.)+(?=layers\.)")


def state_of(model: nn.Module) -> dict[str, Tensor]:
    """What a checkpoint holds, module by module, with a tied weight once. A router's bias is such a buffer."""
    state: dict[str, Tensor] = {}
    seen: set[int] = set()
    for prefix, module in model.named_modules():
        tensors: list[tuple[str, Tensor]] = list(module.named_parameters(prefix, recurse=False))
        for name, buffer in module.named_buffers(prefix, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                tensors.append((name, buffer))
        for name, tensor in tensors:
            if id(tensor) not in seen:
                state[name] = tensor
                seen.add(id(tensor))
    return state


def persistent_buffers(model: nn.Module) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in state_of(model).items() if not isinstance(tensor, nn.Parameter)}


def from_the_layers_on(name: str) -> str:
    """A language model's layers have another prefix in each class that holds them, and in files."""
    return LANGUAGE_MODEL.sub("", name)


def under_checkpoint_names(model: Any, weights: Weights) -> Iterator[tuple[str, Tensor]]:
    """transformers renames and stacks some weights as it loads them, and other libraries expect the files' own form.

    A conversion may join the weights of one block, such as a layer's attention, so those go through it together.
    """
    for _, block in groupby(weights, key=lambda item: _block_of(item[0])):
        yield from revert_weight_conversion(model, dict(block)).items()


def _block_of(name: str) -> list[str]:
    """A name's parts up to the one after the layer's number, such as `model.layers.3.mlp`. Else its module's parts."""
    parts = name.split(".")
    for index, part in enumerate(parts):
        if part.isdigit():
            return parts[: index + 2]
    return parts[:-1]
