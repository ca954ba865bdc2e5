"""Finds at load the fastest layout that gives this model's stock results. Other recurrences would mix packed rows."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verl_lite.attention.kernels import choose_kernel
from verl_lite.attention.linear import Inputs, linear_layers
from verl_lite.attention.plan import AttentionPlan, use_planned_attention, use_stock_attention
from verl_lite.attention.traits import AttentionTraits, layer_types
from verl_lite.attention.varlen import AttentionOptions, soft_cap
from verl_lite.batch import Batch, Ragged
from verl_lite.config.plan import PassPlan
from verl_lite.devices.collectives import largest_over_ranks
from verl_lite.devices.fast_path import is_machine_fault
from verl_lite.engine.heads import Head, Layout, PolicyHead

# The largest `gap_to_stock` that rounding explains.
TOLERANCE = {torch.float32: 2e-3, torch.bfloat16: 0.2}
PACKABLE_LAYERS = {"full_attention", "sliding_attention", "chunked_attention"}
# What a model raises for a way of calling it that it does not know.
REFUSALS = (TypeError, ValueError, NotImplementedError, AttributeError, RuntimeError, IndexError, KeyError)


def why_never_packed(model: Any) -> str | None:
    """A reason against packing that shows without any weights, or None."""
    config = model.config.get_text_config()
    if not hasattr(config, "num_attention_heads"):
        return "it has recurrent layers"
    unpackable = set(layer_types(config)) - PACKABLE_LAYERS
    if linear_layers(model):
        unpackable.discard("linear_attention")
    if unpackable:
        return f"it has {', '.join(sorted(unpackable))} layers"
    if not model._can_set_attn_implementation():
        return "its attention cannot be replaced"
    return None


def build_on_fastest_path(
    build: Callable[[], Head], device: torch.device, dtype: torch.dtype, use_triton: bool
) -> tuple[Head, str | None]:
    """Returns the head, and why it does not pack. Every rank must call this together.

    The packed layout is tried first, and then the padded one. Each is tried on hidden states, and then on the model's
    own logits. If none gives the stock results, the head runs one sequence at a time.
    """
    head = build()
    if not head.per_token:
        return head, None
    use_stock_attention(head.model)
    batch = _trial_batch(head.config.vocab_size)
    why_not_packed = why_never_packed(head.model)
    stock = _stock_results(head, batch, device)
    layouts: list[Layout] = ["padded"] if why_not_packed else ["packed", "padded"]
    needs_own_logits = isinstance(head, PolicyHead) and _changes_logits(head, batch, device)
    hidden_state_choices = [False] if needs_own_logits else [True, False]

    for layout in layouts:
        if layout == "packed":
            head.kernel = choose_kernel(device, dtype, AttentionTraits.of(head.model), use_triton)
        for reads_hidden_states in hidden_state_choices:
            head.layout = layout
            head.reads_hidden_states = reads_hidden_states
            problem, has_raised = _try_path(head, batch, stock, TOLERANCE[dtype])
            if problem is None:
                return head, None if head.packs else why_not_packed
            if layout == "packed":
                why_not_packed = problem
            if has_raised:
                # FSDP does not recover from a forward pass that was cut short. The old model must be freed first.
                del head
                head = build()
                if layout == "packed":
                    break

    use_stock_attention(head.model)
    head.layout = "single"
    head.reads_hidden_states = False
    return head, why_not_packed


def gap_to_stock(ours: Tensor, stock: Tensor) -> float:
    """The error, as a share of the stock results' spread."""
    spread = (stock - stock.mean()).norm() + 0.01 * stock.norm() + 1e-12
    return ((ours - stock).norm() / spread).nan_to_num(torch.inf).item()


def _trial_batch(vocab_size: int) -> Batch:
    """Two random responses of different lengths to one prompt."""
    prompt, first, second = np.random.default_rng(0).integers(vocab_size, size=(3, 6))
    return Batch(
        {
            "prompt_ids": Ragged.from_rows([prompt, prompt], np.int32),
            "response_ids": Ragged.from_rows([first[:4], second], np.int32),
            "prefix": np.zeros(2, np.int64),
        }
    )


def _stock_results(head: Head, batch: Batch, device: torch.device) -> Tensor:
    """The results of a head that is still on its first path, one sequence at a time."""
    results = []
    for row in range(len(batch)):
        inputs = head.prepare(batch.take([row]), PassPlan(), device)
        results.append(first_output(head, inputs))
    return torch.cat(results)


@torch.no_grad()
def first_output(head: Head, inputs: Any) -> Tensor:
    """The log-probs of a policy, or the values of a critic."""
    return next(iter(head(inputs).values()))


def _changes_logits(head: Head, batch: Batch, device: torch.device) -> bool:
    """Whether the model does more to its output layer's results than the soft cap that we know of.

    A cap hardly changes small logits, so the layer's results are replaced with large ones.
    """
    layer = head.model.get_output_embeddings()
    if not isinstance(getattr(layer, "weight", None), Tensor):
        return True
    large_logits = torch.linspace(-60, 60, layer.weight.shape[0], device=device)

    def replace_logits(module: nn.Module, args: Any, logits: Tensor) -> Tensor:
        return large_logits.to(logits.dtype).expand_as(logits).clone()

    inputs = head.prepare(batch.take([1]), PassPlan(), device)
    with layer.register_forward_hook(replace_logits):
        log_probs = first_output(head, inputs)
    expected = soft_cap(large_logits, head.logit_softcap).log_softmax(-1)[inputs.targets]
    return largest_over_ranks(gap_to_stock(log_probs, expected)) >= 0.02


def _try_path(head: Head, batch: Batch, stock: Tensor, limit: float) -> tuple[str | None, bool]:
    """What is wrong with the head's present path, or None, and whether the model raised."""
    try:
        return _difference(head, batch, stock, limit), False
    except REFUSALS as error:
        if is_machine_fault(error):
            raise
        return f"its {head.layout} forward fails: {error}", True


def _difference(head: Head, batch: Batch, stock: Tensor, limit: float) -> str | None:
    inputs = head.prepare(batch, PassPlan(), stock.device)
    if head.packs:
        use_planned_attention(head.model)
        inputs.attention = _WatchedPlan(inputs.attention)
    else:
        use_stock_attention(head.model)
    gap = largest_over_ranks(gap_to_stock(first_output(head, inputs), stock))
    if gap >= limit:
        return f"its {head.layout} results differ from the stock ones by {gap:.1%}"
    if head.packs and inputs.attention.recurrences < len(linear_layers(head.model)):
        return "its linear attention cannot be replaced"
    if head.packs:
        return _problem_with_windows(head.config, inputs.attention.windows)
    return None


def _problem_with_windows(config: Any, windows: set[int | None]) -> str | None:
    """The trial batch is shorter than a real window, so equal results do not show that the window arrives."""
    if not windows:
        return "its attention cannot be replaced"
    kinds = layer_types(config)
    has_sliding_layers = "sliding_attention" in kinds or not kinds
    if has_sliding_layers and getattr(config, "sliding_window", None) and windows == {None}:
        return "it does not pass its sliding window to the attention function"
    return None


class _WatchedPlan:
    """Notes the windows that the model's layers ask for, and counts the linear layers that come to it."""

    def __init__(self, plan: AttentionPlan) -> None:
        self._plan = plan
        self.recurrences = 0
        self.windows: set[int | None] = set()
        self.dynamic_tensors: list[Tensor] | None = None

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        self.windows.add(options.window)
        return self._plan.attend(module, query, key, value, options)

    def recur(self, module: nn.Module, inputs: Inputs) -> Tensor:
        self.recurrences += 1
        return self._plan.recur(module, inputs)
