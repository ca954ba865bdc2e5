"""LoRA through peft, which is imported only where it is used."""

import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from verl_lite.config.roles import ModelConfig
from verl_lite.devices.collectives import gather_full
from verl_lite.models.multimodal import is_multimodal, towers_of
from verl_lite.models.weights import LANGUAGE_MODEL, from_the_layers_on, state_of

ADAPTER = "default"
PEFT_PREFIX = "base_model.model."
# peft's other ways to start an adapter, such as PiSSA, take a part out of the base weights.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def add_adapter(model: Any, config: ModelConfig) -> Any:
    """Changes `model` in place, and returns peft's wrapper around it."""
    from peft import LoraConfig, get_peft_model
    from transformers.pytorch_utils import Conv1D

    if config.lora_adapter_path:
        adapter = LoraConfig.from_pretrained(config.lora_adapter_path)
        adapter.inference_mode = False
        if adapter.init_lora_weights not in PLAIN_STARTS:
            raise ValueError(
                f"the adapter {config.lora_adapter_path} has init_lora_weights={adapter.init_lora_weights}, which "
                "changes the base weights. Merge it into the model with peft, and train a new adapter on that."
            )
        if isinstance(adapter.target_modules, set):
            adapter.target_modules = set(map(from_the_layers_on, adapter.target_modules))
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
    wrapper = get_peft_model(model, adapter)
    if config.lora_adapter_path:
        _load_adapter(wrapper, config.lora_adapter_path)
    elif config.exclude_modules:
        _check_excluded(model, config.exclude_modules)
    _check_mergeable(model)
    if is_multimodal(model.config):  # Short names would also match the towers, which are back in an export.
        layers = adapted_layers(model)
        wrapper.active_peft_config.target_modules = {
            name for name in layers if not hasattr(layers[name], "parameter_name")
        }
    return wrapper.eval()


def adapts_a_tower(path: str, model: Any) -> bool:
    from peft import load_peft_weights

    towers = {name.rpartition(".")[2] for name in towers_of(model)}
    return any(towers.intersection(name.split(".")) for name in load_peft_weights(path, device="cpu"))


def _load_adapter(wrapper: Any, path: str) -> None:
    """peft passes over a tensor that matches no layer, and the run would then train from the base model.

    The same language model has another prefix inside a multimodal class, so names count from its layers on.
    """
    from peft import load_peft_weights, set_peft_model_state_dict

    model = wrapper.get_base_model()
    layers = [name for name in adapted_layers(model) if LANGUAGE_MODEL.match(name)]
    prefix = layers[0].removesuffix(from_the_layers_on(layers[0])) if layers else ""
    stored = {}
    for name, weight in load_peft_weights(path, device="cpu").items():
        inner = name.removeprefix(PEFT_PREFIX)
        short = from_the_layers_on(inner)
        if prefix and short != inner:
            name = PEFT_PREFIX + prefix + short
        stored[name] = weight
    with warnings.catch_warnings(action="ignore"):  # The pre-flight's model has no memory to copy into.
        report = set_peft_model_state_dict(wrapper, stored)
    if report.unexpected_keys:
        raise ValueError(f"these tensors of the adapter {path} match no layer: {sorted(report.unexpected_keys)[:4]}")
    missing = [name for name in report.missing_keys if ".lora_" in name]
    if missing:
        raise ValueError(f"the adapter {path} lacks tensors for layers that its config names: {missing[:4]}")


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if ADAPTER in getattr(module, "lora_A", ())}


def _check_excluded(model: Any, excluded: str | list[str]) -> None:
    """peft adapts a stack of experts, or a router, as a parameter, and `exclude_modules` does not apply to those."""
    pattern = excluded if isinstance(excluded, str) else rf"(.*\.)?({'|'.join(map(re.escape, excluded))})"
    for name, layer in adapted_layers(model).items():
        module = name.replace(".base_layer", "")
        weight = f"{module}.{getattr(layer, 'parameter_name', '')}"
        if hasattr(layer, "parameter_name") and (re.fullmatch(pattern, module) or re.fullmatch(pattern, weight)):
            raise ValueError(
                f"peft would adapt {weight} in spite of actor_rollout_ref.model.exclude_modules. To leave routers and "
                "routed experts frozen, list only the attention's layers in actor_rollout_ref.model.target_modules."
            )


def _check_mergeable(model: Any) -> None:
    """The rollout gets W + BA, and the reference scales BA by 0. Both need the adapter to be nothing else."""
    plain = {f"{name}.lora_{side}.{ADAPTER}.weight" for name in adapted_layers(model) for side in "AB"}
    other = [name for name, weight in model.named_parameters() if weight.requires_grad and name not in plain]
    if other:
        raise ValueError(f"Only plain LoRA on linear layers is supported, but the adapter also trains {other[:4]}")
    embedding = model.get_input_embeddings().weight
    tied = [name for name, layer in adapted_layers(model).items() if _weight_of(layer) is embedding]
    if tied:
        raise ValueError(
            f"{tied[0]} shares its weight with the input embeddings, so merging its adapter would change those too. "
            "Leave it out of actor_rollout_ref.model.target_modules."
        )


@contextmanager
def adapter_off(model: nn.Module) -> Iterator[None]:
    """Scale the adapter by 0. peft's own switch also flips `requires_grad`, which FSDP has already read."""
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
    wide_inputs = torch.cat([inputs, low_rank], -1)
    wide_weight = torch.cat([layer.weight, layer.lora_B[ADAPTER].weight], -1)
    return wide_inputs, wide_weight


def merged_weights(model: nn.Module, dtype: torch.dtype, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Whole tensors under the plain model's names, with any adapter added in."""
    adapted = {id(_weight_of(layer)): layer for layer in adapted_layers(model).values()}
    for name, parameter in state_of(model).items():
        plain_name = name.replace(".base_layer", "")
        if not isinstance(parameter, nn.Parameter):
            yield plain_name, parameter  # A buffer is whole on every rank, and keeps its precision.
        elif id(parameter) in adapted:
            yield plain_name, _merged_weight(parameter, adapted[id(parameter)], device).to(dtype)
        elif ".lora_" not in name:
            yield plain_name, gather_full(parameter, dtype, device)


def _weight_of(layer: Any) -> Tensor:
    """A stack of experts, or a router, is adapted as a parameter and not as a module."""
    return getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))


def _merged_weight(weight: Tensor, layer: Any, device: torch.device) -> Tensor:
    return gather_full(weight, torch.float32, device) + _delta_weight(layer, device)


def _delta_weight(layer: Any, device: torch.device) -> Tensor:
    first, second = (gather_full(factor.weight, torch.float32, device) for factor in _factors_of(layer))
    return _product(layer, first, second).to(device)  # peft moves it to where an offloaded stack of experts lies.


def delta_of_experts(layer: Any, experts: slice) -> Tensor:
    """What the adapter adds to these of a stack's experts. Its factors hold [expert, rank] and [rank, expert]."""
    first, second = (factor.weight for factor in _factors_of(layer))
    count = layer.num_experts
    first = first.unflatten(0, (count, -1))[experts].flatten(0, 1)
    second = second.unflatten(1, (-1, count))[..., experts].flatten(1)
    if experts.stop - experts.start == 1:  # peft would take a single expert for a linear layer.
        first = torch.cat([first, first])
        second = second.repeat_interleave(2, 1)
    layer.num_experts = max(2, experts.stop - experts.start)
    try:
        return _product(layer, first, second)[: experts.stop - experts.start]
    finally:
        layer.num_experts = count


def _factors_of(layer: Any) -> list[Any]:
    return [layer.lora_A[ADAPTER], layer.lora_B[ADAPTER]]


def _product(layer: Any, *weights: Tensor) -> Tensor:
    """peft knows how each kind of layer lays its two factors out, so peft multiplies these in their place."""
    factors = _factors_of(layer)
    own = [factor.weight for factor in factors]
    try:
        for factor, weight in zip(factors, weights, strict=True):
            factor._parameters["weight"] = weight
        return layer.get_delta_weight(ADAPTER)
    finally:
        for factor, weight in zip(factors, own, strict=True):
            factor._parameters["weight"] = weight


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
