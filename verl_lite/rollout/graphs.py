"""Captures a decode step as a CUDA graph, which the host then launches in one call."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

Step = Callable[[], None]
# It runs the step at most three times, and returns a function that repeats the step's kernels on the same tensors.
Capture = Callable[[Step], Step]


class CudaGraphs:
    """The graphs share their memory. That is safe because a step leaves its results in tensors made before it."""

    def __init__(self) -> None:
        self._pool: Any = None
        self._stream = torch.cuda.Stream()

    def __call__(self, step: Step) -> Step:
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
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
    """A capture would refuse them too, but torch 2.11's allocator does not recover from a capture that fails."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # It warns that the mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)


def padded_rows(rows: int) -> int:
    """The few row counts that have a graph. From 256 on, the products cost in proportion to it, so steps are finer."""
    return max(8, 1 << (rows - 1).bit_length()) if rows <= 256 else -(-rows // 128) * 128
