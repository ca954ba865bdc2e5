"""Checks at load that packing gives this model's stock results. Recurrent layers, for one, would mix sequences."""

import numpy as np
import torch
from torch import Tensor, nn

from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.engine.attention import ATTENTION_NAME, AttentionPlan
from verl_lite.engine.fast_path import is_machine_fault
from verl_lite.engine.heads import Head
from verl_lite.engine.kernels import choose_kernel
from verl_lite.engine.loading import head_size
from verl_lite.engine.sharding import largest_over_ranks
from verl_lite.engine.varlen import AttentionOptions

TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.2}
PLAIN_LAYERS = {"full_attention", "sliding_attention"}


def unpackable_layers(config: object) -> set[str]:
    """The kinds of layer that the config alone shows packing cannot serve."""
    if not hasattr(config, "num_attention_heads"):
        return {"recurrent"}
    return set(getattr(config, "layer_types", None) or ()) - PLAIN_LAYERS


def try_packing(head: Head, device: torch.device, dtype: torch.dtype, use_triton: bool) -> str | None:
    """Switch the head to packing and return None, or return why not, after which the head must be built again."""
    config = head.model.config
    if kinds := unpackable_layers(config):
        return f"it has {', '.join(sorted(kinds))} layers"
    softcap = getattr(config, "attn_logit_softcapping", None)
    head.kernel = choose_kernel(device, dtype, head_size(config), softcap, use_triton)
    try:
        gap, windows = _gap_to_stock(head, device)
    except (TypeError, ValueError, NotImplementedError, AttributeError, RuntimeError) as error:
        if is_machine_fault(error):
            raise
        return f"its packed forward fails: {error}"
    if not largest_over_ranks(np.nan_to_num(gap, nan=np.inf)) < TOLERANCE[dtype]:
        return f"its packed results differ from the stock ones by {gap:.1%}"
    slides = "sliding_attention" in (getattr(config, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(config, "sliding_window", None) and windows == {None}:
        return "it does not pass its sliding window to the attention function"
    return None


@torch.no_grad()
def _gap_to_stock(head: Head, device: torch.device) -> tuple[float, set[int | None]]:
    tokens = np.random.default_rng(0).integers(head.model.config.vocab_size, size=(3, 6))
    batch = Batch(
        {
            "prefix": np.zeros(2, np.int64),
            "prompt_ids": Ragged.from_rows([tokens[0]] * 2, np.int32),
            "response_ids": Ragged.from_rows(tokens[1:], np.int32),
        }
    )
    # Eager attention rounds its scores, which in bf16 ruins a model with large key biases. SDPA has no soft cap.
    exact = head.model._supports_sdpa and not getattr(head.model.config, "attn_logit_softcapping", None)
    head.model.set_attn_implementation("sdpa" if exact else "eager")
    stock = torch.cat(
        [next(iter(head(head.prepare(batch.take([row]), PassPlan(), device)).values())) for row in (0, 1)]
    )
    head.model.set_attn_implementation(ATTENTION_NAME)
    head.packs = True
    pack = head.prepare(batch, PassPlan(), device)
    pack.attention = watched = _WatchedPlan(pack.attention)
    packed = next(iter(head(pack).values()))
    spread = (stock - stock.mean()).norm() + 0.01 * stock.norm() + 1e-12
    return ((packed - stock).norm() / spread).item(), watched.windows


class _WatchedPlan:
    """Notes the windows that the model's layers ask for."""

    def __init__(self, plan: AttentionPlan) -> None:
        self._plan = plan
        self.windows: set[int | None] = set()
        self.dynamic_tensors: list[Tensor] | None = None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.windows.add(options.window)
        return self._plan.attend(module, query, key, value, options)
