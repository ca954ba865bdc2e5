"""LoRA through peft, which is imported only where it is used."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from verl_lite.config.roles import ModelConfig
from verl_lite.engine.multimodal import is_multimodal
from verl_lite.engine.sharding import gather_full
from verl_lite.engine.weights import state_of

ADAPTER = "default"


def add_adapter(model: Any, config: ModelConfig, weights: bool = True) -> Any:
    """Changes `model` in place, and returns peft's wrapper around it. Without `weights`, a saved one's are not read."""
    from peft import LoraConfig, PeftModel, get_peft_model
    from transformers.pytorch_utils import Conv1D

    if config.lora_adapter_path:
        adapter = LoraConfig.from_pretrained(config.lora_adapter_path, inference_mode=False)
    else:
        adapter = LoraConfig(
            task_type="CAUSAL_LM",
            r=config.lora_rank,
            lora_alpha=config.lora_alpha,
            target_modules=config.target_modules,
            exclude_modules=config.exclude_modules,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        )
    adapter.base_model_name_or_path = model.name_or_path
    if config.lora_adapter_path and weights:
        wrapper = PeftModel.from_pretrained(
            model, config.lora_adapter_path, config=adapter, is_trainable=True, torch_device="cpu"
        )
    else:
        wrapper = get_peft_model(model, adapter)
    _check_mergeable(model)
    if is_multimodal(model.config):  # Short names would also match the towers, which are back in an export.
        layers = adapted_layers(model)
        wrapper.active_peft_config.target_modules = {
            name for name in layers if not hasattr(layers[name], "parameter_name")
        }
    return wrapper.eval()


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if ADAPTER in getattr(module, "lora_A", ())}


def _check_mergeable(model: Any) -> None:
    """The rollout gets W + BA, and the reference scales BA by 0. Both need the adapter to be nothing else."""
    plain = {f"{name}.lora_{side}.{ADAPTER}.weight" for name in adapted_layers(model) for side in "AB"}
    if other := [name for name, weight in model.named_parameters() if weight.requires_grad and name not in plain]:
        raise ValueError(f"Only plain LoRA on linear layers is supported, but the adapter also trains {other[:4]}")
    embedding = model.get_input_embeddings().weight
    if tied := [name for name, layer in adapted_layers(model).items() if _weight_of(layer) is embedding]:
        raise ValueError(
            f"{tied[0]} shares its weight with the input embeddings, so merging its adapter would change those too. "
            "Leave it out of actor_rollout_ref.model.target_modules."
        )


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """peft's own switch also flips `requires_grad`, which FSDP has already read."""
    layers = adapted_layers(model).values()
    for layer in layers:
        layer.set_scale(ADAPTER, 0)
    try:
        yield
    finally:
        for layer in layers:
            layer.set_scale(ADAPTER, 1)


def as_one_product(layer: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Inputs and a weight whose product is a linear layer's, before its bias. An adapter adds columns to both."""
    if not adapted_layers(layer):
        return inputs, layer.weight
    low_rank = layer.lora_A[ADAPTER](inputs) * layer.scaling[ADAPTER]
    return torch.cat([inputs, low_rank], -1), torch.cat([layer.weight, layer.lora_B[ADAPTER].weight], -1)


def merged_weights(model: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors under the plain model's names, with any adapter added in."""
    adapted = {id(_weight_of(layer)): layer for layer in adapted_layers(model).values()}
    for name, parameter in state_of(model).items():
        plain_name = name.replace(".base_layer", "")
        if not isinstance(parameter, nn.Parameter):
            yield plain_name, parameter  # A buffer is whole on every rank, and keeps its precision.
        elif (layer := adapted.get(id(parameter))) is not None:
            yield plain_name, (gather_full(parameter, torch.float32) + _change_of(layer)).to(dtype)
        elif ".lora_" not in name:
            yield plain_name, gather_full(parameter, dtype)


def _weight_of(layer: Any) -> Tensor:
    """A stack of experts, or a router, is adapted as a parameter and not as a module."""
    return getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))


def _change_of(layer: Any) -> Tensor:
    """peft knows how each kind of layer lays its two factors out, so it multiplies whole copies of them."""
    factors = layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]
    with ExitStack() as meanwhile:
        for factor in factors:
            meanwhile.enter_context(patch.dict(factor._parameters, weight=gather_full(factor.weight, torch.float32)))
        return layer.get_delta_weight(ADAPTER)


def describe_experts(model: nn.Module) -> str | None:
    """What the adapter does with a mixture's routed experts."""
    stacks = {id(weight) for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name}
    if not stacks:
        return None
    adapted = {id(_weight_of(layer)) for layer in adapted_layers(model).values()}
    if not adapted & stacks:
        return "LoRA leaves the routed experts frozen"
    return (
        "LoRA gives each routed expert an adapter of its own; to leave them frozen, list only the attention's layers "
        "in actor_rollout_ref.model.target_modules"
    )
