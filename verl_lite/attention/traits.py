"""What a model's attention asks of a kernel."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from verl_lite.attention.varlen import AttentionOptions


def layer_configs(config: Any) -> list[Any]:
    """A config for each layer if the layers differ, as Gemma 4's do in their heads. Else only the model's config."""
    if getattr(config, "is_heterogeneous", False):
        return list(config.per_layer_config)
    return [config]


def layer_types(config: Any) -> list[str]:
    """Each layer's kind, such as `sliding_attention`. The list is empty for a config that names none."""
    return list(getattr(config, "layer_types", None) or ())


def head_size(config: Any) -> int:
    """The largest head size of any layer's queries and keys. Latent attention calls it `qk_head_dim`."""
    sizes = []
    for layer in layer_configs(config):
        named = getattr(layer, "qk_head_dim", None) or getattr(layer, "head_dim", None)
        sizes.append(named or layer.hidden_size // layer.num_attention_heads)
    return max(sizes)


def kv_heads(config: Any) -> int:
    """The most KV heads that any layer has."""
    counts = []
    for layer in layer_configs(config):
        counts.append(getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads)
    return max(counts)


def head_splits(config: Any) -> list[int]:
    """The numbers of ranks over which every layer's heads can be spread. Too few KV heads are repeated."""
    if not hasattr(config, "num_attention_heads"):
        return [1]
    sizes = list(range(1, config.num_attention_heads + 1))
    for layer in layer_configs(config):
        sizes = [size for size in sizes if layer.num_attention_heads % size == 0]
        sizes = [size for size in sizes if kv_heads(layer) % size == 0 or size % kv_heads(layer) == 0]
    linear_heads = getattr(config, "linear_num_key_heads", None)
    return [size for size in sizes if not linear_heads or linear_heads % size == 0]


@dataclass(frozen=True)
class AttentionTraits:
    """The features of a model's attention on which a kernel is tried before it is used."""

    head_size: int
    softcap: float | None = None
    has_chunks: bool = False
    has_sinks: bool = False

    @classmethod
    def of(cls, model: Any) -> "AttentionTraits":
        config = model.config.get_text_config()
        return cls(
            head_size=head_size(config),
            softcap=getattr(config, "attn_logit_softcapping", None),
            has_chunks="chunked_attention" in layer_types(config),
            has_sinks=any(hasattr(module, "sinks") for module in model.modules()),
        )

    def trial_options(self, heads: int, device: torch.device, dtype: torch.dtype) -> list[AttentionOptions]:
        """Each kind of attention that a kernel must get right for this model."""
        sinks = None
        if self.has_sinks:
            sinks = torch.linspace(-1, 3, heads).to(device, dtype).requires_grad_()
        full = AttentionOptions(scale=self.head_size**-0.5, softcap=self.softcap, sinks=sinks)
        options = [full, replace(full, window=4)]
        if self.has_chunks:
            options.append(replace(full, window=4, chunked=True))
        return options
