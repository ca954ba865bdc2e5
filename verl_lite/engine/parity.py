"""Finds at load the fastest layout that gives this model's stock results. Recurrent layers would mix packed rows."""

from collections.abc import Callable
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.engine.attention import AttentionPlan, use_planned_attention, use_stock_attention
from verl_lite.engine.fast_path import is_machine_fault
from verl_lite.engine.heads import Head, Layout
from verl_lite.engine.kernels import choose_kernel
from verl_lite.engine.sharding import largest_over_ranks
from verl_lite.engine.traits import AttentionTraits
from verl_lite.engine.varlen import AttentionOptions

TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.2}
PACKABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# What a model raises for a way of calling it that it does not know.
REFUSALS = (TypeError, ValueError, NotImplementedError, AttributeError, RuntimeError, IndexError, KeyError)


def why_never_packed(model: Any) -> str | None:
    """What shows without any weights that packing cannot serve it."""
    config = model.config.get_text_config()
    if not hasattr(config, "num_attention_heads"):
        return "it has recurrent layers"
    if kinds := set(getattr(config, "layer_types", None) or ()) - PACKABLE_LAYERS:
        return f"it has {', '.join(sorted(kinds))} layers"
    return None if model._can_set_attn_implementation() else "its attention cannot be replaced"


def build_on_fastest_path(
    build: Callable[[], Head], device: torch.device, dtype: torch.dtype, use_triton: bool
) -> tuple[Head, str | None]:
    """The head, and why it does not pack. Every rank must call it together."""
    head = build()
    if not head.per_token:
        return head, None
    use_stock_attention(head.model)
    batch, why_not_packed = _trial_batch(head.config.vocab_size), why_never_packed(head.model)
    stock = torch.cat([_first_output(head, head.prepare(batch.take([row]), PassPlan(), device)) for row in (0, 1)])
    layouts: list[Layout] = ["padded"] if why_not_packed else ["packed", "padded"]
    packing_fails = False
    for layout, reads_hidden_states in product(layouts, (True, False)):
        if layout == "packed" and packing_fails:
            continue
        head.layout, head.reads_hidden_states = layout, reads_hidden_states
        if head.packs and reads_hidden_states:
            head.kernel = choose_kernel(device, dtype, AttentionTraits.of(head.model), use_triton)
        try:
            problem, has_failed = _difference(head, batch, stock, TOLERANCE[dtype]), False
        except REFUSALS as error:
            if is_machine_fault(error):
                raise
            problem, has_failed = f"its {layout} forward fails: {error}", True
        if not problem:
            return head, None if head.packs else why_not_packed
        if head.packs:
            why_not_packed, packing_fails = problem, has_failed
        if has_failed:  # FSDP does not recover from a forward pass that was cut short.
            del head
            head = build()
    use_stock_attention(head.model)
    head.layout, head.reads_hidden_states = "single", False
    return head, why_not_packed


def gap_to_stock(ours: Tensor, stock: Tensor) -> float:
    """The error, as a share of the stock results' spread."""
    spread = (stock - stock.mean()).norm() + 0.01 * stock.norm() + 1e-12
    return ((ours - stock).norm() / spread).nan_to_num(torch.inf).item()


def _trial_batch(vocabulary: int) -> Batch:
    tokens = np.random.default_rng(0).integers(vocabulary, size=(3, 6))
    columns = {"prompt_ids": [tokens[0]] * 2, "response_ids": [tokens[1, :4], tokens[2]]}
    ragged = {name: Ragged.from_rows(rows, np.int32) for name, rows in columns.items()}
    return Batch(ragged).with_columns(prefix=np.zeros(2, np.int64))


@torch.no_grad()
def _first_output(head: Head, inputs: Any) -> Tensor:
    return next(iter(head(inputs).values()))


def _difference(head: Head, batch: Batch, stock: Tensor, limit: float) -> str | None:
    (use_planned_attention if head.packs else use_stock_attention)(head.model)
    inputs, windows = head.prepare(batch, PassPlan(), stock.device), None
    if head.packs:
        inputs.attention = _WatchedPlan(inputs.attention)
        windows = inputs.attention.windows
    if not (gap := largest_over_ranks(gap_to_stock(_first_output(head, inputs), stock))) < limit:
        return f"its {head.layout} results differ from the stock ones by {gap:.1%}"
    if windows == set():
        return "its attention cannot be replaced"
    slides = "sliding_attention" in (getattr(head.config, "layer_types", None) or ["sliding_attention"])
    if slides and getattr(head.config, "sliding_window", None) and windows == {None}:
        return "it does not pass its sliding window to the attention function"
    return None


class _WatchedPlan:
    """Notes the windows that the model's layers ask for."""

    def __init__(self, plan: AttentionPlan) -> None:
        self._plan = plan
        self.windows: set[int | None] = set()
        self.dynamic_tensors: list[Tensor] | None = None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.windows.add(options.window)
        return self._plan.attend(module, query, key, value, options)
