"""The language model inside a checkpoint that also holds towers for images or audio."""

from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForMultimodalLM, PreTrainedModel


def is_multimodal(config: Any) -> bool:
    return config.get_text_config() is not config


def class_for(auto_class: Any, config: Any) -> Any:
    """For some multimodal checkpoints, the causal class is the language model alone, under other names."""
    has_a_whole_class = is_multimodal(config) and type(config) in AutoModelForMultimodalLM._model_mapping
    return AutoModelForMultimodalLM if auto_class is AutoModelForCausalLM and has_a_whole_class else auto_class


def backbone_of(model: Any) -> Any:
    """What turns tokens into last hidden states: the innermost model that holds the token embeddings."""
    embeddings = model.get_input_embeddings()
    inner = [one for one in model.modules() if isinstance(one, PreTrainedModel) and one is not model]
    return next((one for one in reversed(inner) if embeddings in one.modules()), model.base_model)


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
    """They then take no memory, optimizer state or time in a sync. An export reads them from the base model."""
    for name in towers_of(model):
        model.set_submodule(name, nn.Identity())
    return model
