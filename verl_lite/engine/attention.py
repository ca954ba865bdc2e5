"""The one attention function that we register with transformers. It hands over to the plan that came with the input."""

from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers import AttentionInterface

from verl_lite.engine.kernels import Kernel
from verl_lite.engine.segments import Segments
from verl_lite.engine.ulysses import SequenceGroup
from verl_lite.engine.varlen import AttentionOptions

ATTENTION_NAME = "verl_lite"


class AttentionPlan(Protocol):
    """Says which tokens see which. It reaches the layers through `planned_inputs`."""

    # The tensors whose length varies from call to call, or None for a plan that cannot be compiled.
    dynamic_tensors: list[Tensor] | None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """`module` is the layer's attention. All tensors are [tokens, heads, head size]."""
        ...


class PackedAttention:
    def __init__(self, segments: Segments, kernel: Kernel, group: SequenceGroup) -> None:
        self._segments, self._kernel, self._group = segments, kernel, group
        self.dynamic_tensors: list[Tensor] | None = [segments.tiles, segments.positions]

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        query, key, value = self._group.split_heads(query, key, value)
        if options.sinks is not None:
            options = replace(options, sinks=options.sinks.chunk(self._group.size)[self._group.index])
        return self._group.split_tokens(self._kernel(query, key, value, self._segments, options))


def use_planned_attention(model: Any) -> None:
    """A layer states its chunks only in the mask, which we do not build, so its modules are given their length."""
    model.set_attn_implementation(ATTENTION_NAME)
    config = model.config.get_text_config()
    kinds = dict(enumerate(getattr(config, "layer_types", None) or ()))
    for module in model.modules():
        if kinds.get(getattr(module, "layer_idx", -1)) == "chunked_attention":
            module.attention_chunk = config.attention_chunk_size


def use_stock_attention(model: Any) -> None:
    """Eager attention rounds its scores, which in bf16 ruins a model with large key biases. SDPA has no soft cap."""
    exact = model._supports_sdpa and not getattr(model.config.get_text_config(), "attn_logit_softcapping", None)
    model.set_attn_implementation("sdpa" if exact else "eager")


def planned_inputs(input_ids: Tensor, positions: Tensor, plan: AttentionPlan) -> dict[str, Any]:
    """A model's arguments for one row of tokens. Not every model hands `position_ids` on to its attention."""
    inputs = {"input_ids": input_ids, "position_ids": positions, "token_positions": positions}
    return inputs | {"attention_plan": plan, "use_cache": False}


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
    chunk, value_size = getattr(module, "attention_chunk", None), value.shape[-1]
    options = AttentionOptions(scaling or query.shape[-1] ** -0.5, chunk or sliding_window, softcap, bool(chunk), s_aux)
    tensors = [tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value)]
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        tensors[0] = _retuned(module, tensors[0], token_positions[0])
    if value_size != key.shape[-1]:  # The kernels take one size, and zeros change no product.
        tensors = [pad(tensor, (0, max(value_size, key.shape[-1]) - tensor.shape[-1])) for tensor in tensors]
    query, key, value = tensors
    return attention_plan.attend(module, query, key, value, options)[None, ..., :value_size], None


def _retuned(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Such a layer scales each query by its place in the row, where a packed row needs its place in its sequence."""
    right, applied = (
        ((places + 1) // module.floor_scale).float().log1p() * module.attn_scale + 1
        for places in (positions, torch.arange(len(query), device=query.device))
    )
    return (query * (right / applied)[:, None, None]).to(query.dtype)


AttentionInterface.register(ATTENTION_NAME, planned_attention)
