"""What a model's attention asks of a kernel."""

from dataclasses import dataclass
from typing import Any

import torch

from verl_lite.engine.varlen import AttentionOptions


def head_size(config: Any) -> int:
    """That of queries and keys. Latent attention has a name of its own for it."""
    named = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None)
    return named or config.hidden_size // config.num_attention_heads


def kv_heads(config: Any) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


@dataclass(frozen=True)
class AttentionTraits:
    head_size: int
    softcap: float | None = None
    has_chunks: bool = False
    has_sinks: bool = False

    @classmethod
    def of(cls, model: Any) -> "AttentionTraits":
        config = model.config.get_text_config()
        return cls(
            head_size(config),
            getattr(config, "attn_logit_softcapping", None),
            "chunked_attention" in (getattr(config, "layer_types", None) or ()),
            any(hasattr(module, "sinks") for module in model.modules()),
        )

    def trial_options(self, heads: int, device: torch.device, dtype: torch.dtype) -> list[AttentionOptions]:
        """Each kind of attention that a kernel must get right for this model."""
        sinks = torch.linspace(-1, 3, heads).to(device, dtype).requires_grad_() if self.has_sinks else None
        windows = [(None, False), (4, False), *[(4, True)] * self.has_chunks]
        return [AttentionOptions(self.head_size**-0.5, size, self.softcap, chunked, sinks) for size, chunked in windows]
