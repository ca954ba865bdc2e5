"""Measures memory, which is the device's on CUDA and the process's resident set on CPU, and sets CUDA's allocator."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

GIB = 1 << 30
_unmapped_bytes = 0


def set_expandable_segments(wanted: bool) -> None:
    """Micro-batches of any length, and a KV pool that is freed at each step, would fragment fixed segments.

    A choice that the user has made in torch's own variables stays.
    """
    given = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF")
    if given and ("expandable_segments" in given or "backend" in given):
        return
    # torch resets every option that the text leaves out.
    options = [given] if given else []
    options.append(f"expandable_segments:{wanted}")
    torch._C._accelerator_setAllocatorSettings(",".join(options))


@contextlib.contextmanager
def fixed_segments(device: torch.device) -> Iterator[None]:
    """vLLM's own memory pool, which lets it sleep, cannot hold expandable segments."""
    if device.type != "cuda":
        yield
        return
    set_expandable_segments(False)
    try:
        yield
    finally:
        set_expandable_segments(True)


def leave_out(unmapped_bytes: int) -> None:
    """Take this much off `peak_gib`. torch counts it as allocated, although it was given back to the device."""
    global _unmapped_bytes
    _unmapped_bytes = unmapped_bytes


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")  # Linux then resets the peak resident set.


def peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return max(0, torch.cuda.max_memory_allocated() - _unmapped_bytes) / GIB
    with contextlib.suppress(OSError, IndexError):
        status = Path("/proc/self/status").read_text()
        peak_kib = int(status.split("VmHWM:")[1].split()[0])
        return peak_kib * 1024 / GIB
    return psutil.Process().memory_info().rss / GIB


def free_and_total_bytes(device: torch.device) -> tuple[int, int]:
    """For a CUDA device. What torch's allocator holds without using counts as free."""
    free, total = torch.cuda.mem_get_info(device)
    held_but_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return free + held_but_unused, total
