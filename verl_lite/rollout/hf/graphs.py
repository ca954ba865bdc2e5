"""Captures a decode step as a CUDA graph, which the host then launches in one call."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

Step = Callable[[], None]
# A capture runs the step at most three times, and returns a function that repeats its kernels on the same tensors.
Capture = Callable[[Step], Step]
# Beyond about this, copying each row's experts takes longer than the waits that it saves.
MOST_COPIED_EXPERT_BYTES = 1 << 30


class CudaGraphs:
    """The graphs share their memory. That is safe because a step leaves its results in tensors made before it."""

    def __init__(self) -> None:
        self._pool: Any = None
        self._stream = torch.cuda.Stream()

    def __call__(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        current = torch.cuda.current_stream()
        self._stream.wait_stream(current)
        # The outer context restores the stream even where a failed capture does not.
        with torch.cuda.stream(self._stream):
            step()  # Compiling, tuning and cuBLAS's set-up cannot happen inside a capture.
            _refuse_waits(step)
            # NCCL's watchdog thread queries events meanwhile, which the default mode forbids.
            with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                step()
        current.wait_stream(self._stream)
        self._pool = graph.pool()
        return graph.replay


def _refuse_waits(step: Step) -> None:
    """Raise if the step waits for the device.

    A capture would raise too, but torch 2.11's allocator does not recover from a capture that fails.
    """
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # torch warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)


class Experts:
    """How a model's experts can be captured.

    Only Hopper and Blackwell have a grouped product, in bf16. Elsewhere torch loops over the experts, and waits for the
    device to know their rows. A captured step then multiplies by a copy of each row's experts, which needs no wait but
    pays for few rows only.
    """

    def __init__(self, model: Any, device: torch.device, dtype: torch.dtype) -> None:
        self._model = model
        stacks = [module for module in model.modules() if _is_stack_of_experts(module)]
        self._are_copied = bool(stacks) and device.type == "cuda" and not _has_grouped_product(device, dtype)
        self.most_rows = math.inf
        if self._are_copied:
            expert_bytes = sum(weight[0].nbytes for weight in stacks[0].parameters())
            experts_per_token = getattr(model.config.get_text_config(), "num_experts_per_tok", 1)
            self.most_rows = MOST_COPIED_EXPERT_BYTES // (experts_per_token * expert_bytes)

    @contextmanager
    def without_waits(self) -> Iterator[None]:
        if not self._are_copied:
            yield
            return
        before = self._model.config.get_text_config()._experts_implementation
        self._model.set_experts_implementation("batched_mm")
        try:
            yield
        finally:
            self._model.set_experts_implementation(before)


def _is_stack_of_experts(module: Any) -> bool:
    down_proj = getattr(module, "down_proj", None)
    return getattr(down_proj, "ndim", 0) == 3


def _has_grouped_product(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and torch.cuda.get_device_capability(device)[0] in (9, 10)


def padded_rows(rows: int) -> int:
    """Round up to one of the few row counts that have a graph: a power of two, or a multiple of 128."""
    if rows <= 256:
        next_power_of_two = 1 << (rows - 1).bit_length()
        return max(8, next_power_of_two)
    # From here on, the products cost in proportion to the rows, so the steps are finer.
    return math.ceil(rows / 128) * 128
