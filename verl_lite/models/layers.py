"""Finds a model's layers."""

from typing import Any

from torch import nn

from verl_lite.models.multimodal import towers_of


def layers_of(model: Any) -> list[nn.Module]:
    """The decoder layers of the language model."""
    in_towers = set(tower_layers_of(model))
    return [layer for layer in _layers_in(model, model) if layer not in in_towers]


def tower_layers_of(model: Any) -> list[nn.Module]:
    return [layer for name in towers_of(model) for layer in _layers_in(model.get_submodule(name), model)]


def _layers_in(part: nn.Module, model: Any) -> list[nn.Module]:
    layer_classes = set(model._no_split_modules or ())
    layers = []
    for module in part.modules():
        if not isinstance(module, nn.ModuleList):
            continue
        for child in module:
            # FSDP gives a layer a class of its own, which derives from the one that the model names.
            if any(cls.__name__ in layer_classes for cls in type(child).__mro__):
                layers.append(child)
    return layers


def expert_stacks(module: nn.Module) -> list[Any]:
    """The routed experts of transformers' usual form: each weight has a row for each expert."""
    return [inner for inner in module.modules() if is_a_stack_of_experts(inner)]


def is_a_stack_of_experts(module: nn.Module) -> bool:
    return "is_transposed" in vars(module) and hasattr(module, "num_experts")
