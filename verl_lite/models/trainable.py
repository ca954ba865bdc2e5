"""Decides which of a model's weights are trained."""

from contextlib import nullcontext
from typing import Any

from verl_lite.config.roles import ModelConfig, PretrainedConfig, Towers
from verl_lite.models.lora import adapts_a_tower, add_adapter
from verl_lite.models.multimodal import towers_set_aside, without_towers


def choose_trained_weights(model: Any, source: PretrainedConfig, towers: Towers, trains: bool = True) -> Any:
    """Changes `model` in place. Returns peft's wrapper around it, or None without LoRA."""
    model.requires_grad_(False)
    if towers == "removed":
        without_towers(model)
    lora = source if isinstance(source, ModelConfig) and source.uses_lora else None
    if towers == "trained" and lora and lora.lora_adapter_path and not adapts_a_tower(lora.lora_adapter_path, model):
        towers = "frozen"  # Its layers' short names would match the tower's too.
    with towers_set_aside(model) if towers == "frozen" else nullcontext():
        model.requires_grad_(trains)
        return add_adapter(model, lora) if lora else None
