"""The language model inside a checkpoint that also holds towers for images or audio."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def class_for(auto_class: Any, config: Any) -> Any:
    """For some multimodal checkpoints, the causal class is the language model alone, under other names."""
    has_a_whole_class = is_multimodal(config) and type(config) in AutoModelForMultimodalLM._model_mapping
    if auto_class is AutoModelForCausalLM and has_a_whole_class:
        return AutoModelForMultimodalLM
    return auto_class


def backbone_of(model: Any) -> Any:
    """What turns tokens into last hidden states: the innermost model that holds the token embeddings."""
    embeddings = model.get_input_embeddings()
    inner_models = [module for module in model.modules() if isinstance(module, PreTrainedModel) and module is not model]
    for inner in reversed(inner_models):
        if embeddings in inner.modules():
            return inner
    return model.base_model


def without_output_layer(model: Any) -> Any:
    """The part to call for last hidden states. A multimodal wrapper may embed its placeholder tokens in its own way."""
    backbone = backbone_of(model)
    wraps_it = is_multimodal(model.config) and backbone in model.base_model.children() and model.base_model is not model
    return model.base_model if wraps_it else backbone


def towers_of(model: Any) -> list[str]:
    """The names of the modules that text does not pass through."""
    if not is_multimodal(model.config):
        return []
    needed = {backbone_of(model), model.get_output_embeddings(), getattr(model, "score", None)}

    def others(module: nn.Module, prefix: str) -> Iterator[str]:
        for name, child in module.named_children():
            if needed.isdisjoint(child.modules()):
                yield prefix + name
            elif child not in needed:
                yield from others(child, f"{prefix}{name}.")

    return list(others(model, ""))


def without_towers(model: Any) -> Any:
    """Remove the towers, which then cost no memory, optimizer state or sync. An export reads them from the base."""
    for name in towers_of(model):
        model.set_submodule(name, nn.Identity())
    return model


@contextmanager
def towers_set_aside(model: Any) -> Iterator[None]:
    """Whatever is done to the model in this block leaves its towers alone."""
    towers = {name: model.get_submodule(name) for name in towers_of(model)}
    without_towers(model)
    try:
        yield
    finally:
        for name, tower in towers.items():
            model.set_submodule(name, tower)
