"""The one attention function that we register with transformers. It hands over to the plan that came with the input."""

from dataclasses import replace
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface

from verl_lite.attention import linear
from verl_lite.attention.both_ways import Block, with_blocks
from verl_lite.attention.kernels import Kernel
from verl_lite.attention.packed_recurrence import PackedRecurrence
from verl_lite.attention.segments import Segments
from verl_lite.attention.traits import layer_types
from verl_lite.attention.ulysses import SequenceGroup
from verl_lite.attention.varlen import AttentionOptions

ATTENTION_NAME = "verl_lite"


class AttentionPlan(Protocol):
    """Says which tokens see which, and computes that attention. A plan reaches the layers through `planned_inputs`.

    Training uses `PackedAttention`. The plans that read the KV pool are in `rollout/hf/`.
    """

    # The tensors whose length varies from call to call, or None for a plan that cannot be compiled.
    dynamic_tensors: list[Tensor] | None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """`module` is the layer's attention. All tensors are [tokens, heads, head size]."""
        ...

    def recur(self, module: nn.Module, inputs: linear.Inputs) -> Tensor:
        """The same for a layer of linear attention."""
        ...


class PackedAttention:
    """The plan for a packed micro-batch: the kernel, with Ulysses' all-to-all on either side of it."""

    def __init__(self, segments: Segments, kernel: Kernel, group: SequenceGroup, blocks: list[Block]) -> None:
        self._blocks = blocks
        self._segments = segments
        self._kernel = kernel
        self._group = group
        self.dynamic_tensors: list[Tensor] | None = None
        if not blocks:
            self.dynamic_tensors = [segments.tiles, segments.paths, segments.positions]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        query, key, value = self._group.split_heads(query, key, value)
        if options.sinks is not None:
            my_sinks = options.sinks.chunk(self._group.size)[self._group.index]
            options = replace(options, sinks=my_sinks)
        output = self._kernel(query, key, value, self._segments, options)
        output = with_blocks(output, query, key, value, self._blocks, options)
        return self._group.split_tokens(output)

    def recur(self, module: nn.Module, inputs: linear.Inputs) -> Tensor:
        return self._recurrence(module, inputs)

    @cached_property
    def _recurrence(self) -> PackedRecurrence:
        return PackedRecurrence(self._segments, self._group)


def use_planned_attention(model: Any) -> None:
    tower = getattr(model.config, "vision_config", None)
    towers_attention = getattr(tower, "_attn_implementation", None)
    model.set_attn_implementation(ATTENTION_NAME)
    if tower is not None:
        tower._attn_implementation = towers_attention
    linear.use_planned_recurrence(model)
    # A layer states its chunks only in the mask, which we do not build, so its modules are given the chunk length.
    config = model.config.get_text_config()
    chunked_layers = {index for index, kind in enumerate(layer_types(config)) if kind == "chunked_attention"}
    for module in model.modules():
        if getattr(module, "layer_idx", None) in chunked_layers:
            module.attention_chunk = config.attention_chunk_size


def use_stock_attention(model: Any) -> None:
    """Prefer SDPA: eager attention rounds its scores, which in bf16 ruins a model with large key biases."""
    softcap = getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    sdpa_is_exact = model._supports_sdpa and not softcap  # SDPA has no soft cap.
    model.set_attn_implementation("sdpa" if sdpa_is_exact else "eager")


def planned_inputs(input_ids: Tensor, positions: Tensor, plan: AttentionPlan) -> dict[str, Any]:
    """A model's arguments for one row of tokens."""
    return {
        "input_ids": input_ids,
        "position_ids": positions,
        "token_positions": positions,  # Not every model hands `position_ids` on to its attention.
        "attention_plan": plan,
        "use_cache": False,
    }


def planned_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention_plan: AttentionPlan,
    token_positions: Tensor,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    """transformers calls this with tensors of [1, heads, tokens, head size]."""
    if attention_mask is not None:  # We have transformers build none, so the model has made this one itself.
        raise NotImplementedError("its attention has a mask of its own, as sparse attention does")
    chunk = getattr(module, "attention_chunk", None)
    options = AttentionOptions(
        scale=scaling or query.shape[-1] ** -0.5,
        window=chunk or sliding_window,
        softcap=softcap,
        chunked=bool(chunk),
        sinks=s_aux,
    )
    query = query.squeeze(0).transpose(0, 1)
    key = key.squeeze(0).transpose(0, 1)
    value = value.squeeze(0).transpose(0, 1)
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _correct_temperature_tuning(module, query, token_positions[0])

    value_size = value.shape[-1]
    if value_size != key.shape[-1]:  # The kernels take one head size, and zeros change no product.
        head_size = max(value_size, key.shape[-1])
        query = _pad_head_size(query, head_size)
        key = _pad_head_size(key, head_size)
        value = _pad_head_size(value, head_size)
    output = attention_plan.attend(module, query, key, value, options)
    return output[None, ..., :value_size], None


def _pad_head_size(tensor: Tensor, head_size: int) -> Tensor:
    return pad(tensor, (0, head_size - tensor.shape[-1]))


def _correct_temperature_tuning(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """The layer has scaled each query by its index in the row. A packed row needs its position in its sequence."""
    wanted = _tuning_scale(module, positions)
    applied = _tuning_scale(module, torch.arange(len(query), device=query.device))
    return (query * (wanted / applied)[:, None, None]).to(query.dtype)


def _tuning_scale(module: Any, positions: Tensor) -> Tensor:
    return ((positions + 1) // module.floor_scale).float().log1p() * module.attn_scale + 1


AttentionInterface.register(ATTENTION_NAME, planned_attention)
