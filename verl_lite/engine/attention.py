"""The one attention function that we register with transformers. It hands over to the plan that came with the input."""

from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

from verl_lite.engine.kernels import Kernel
from verl_lite.engine.segments import Segments
from verl_lite.engine.ulysses import SequenceGroup
from verl_lite.engine.varlen import AttentionOptions

ATTENTION_NAME = "verl_lite"


class AttentionPlan(Protocol):
    """Says which tokens see which. It is passed to a model as `attention_plan=`."""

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
        return self._group.split_tokens(self._kernel(query, key, value, self._segments, options))


def planned_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    attention_plan: AttentionPlan,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **other: Any,
) -> tuple[Tensor, None]:
    if other.get("s_aux") is not None:
        raise NotImplementedError("it has attention sinks")
    options = AttentionOptions(scaling or query.shape[-1] ** -0.5, sliding_window, softcap)
    query, key, value = (tensor.squeeze(0).transpose(0, 1) for tensor in (query, key, value))
    return attention_plan.attend(module, query, key, value, options)[None], None


AttentionInterface.register(ATTENTION_NAME, planned_attention)
