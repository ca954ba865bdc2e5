"""Measures memory: the device's on CUDA, and the process's resident set on CPU."""

import contextlib
from pathlib import Path

import psutil
import torch

GIB = 1 << 30
_unmapped_bytes = 0


def leave_out(unmapped_bytes: int) -> None:
    """torch counts this much as allocated, although it has been given back to the device."""
    global _unmapped_bytes
    _unmapped_bytes = unmapped_bytes


def reset_peak(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def peak_gib(device: torch.device) -> float:
    if device.type == "cuda":
        return max(0, torch.cuda.max_memory_allocated() - _unmapped_bytes) / GIB
    with contextlib.suppress(OSError, IndexError):
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024 / GIB
    return psutil.Process().memory_info().rss / GIB


def free_and_total_bytes(device: torch.device) -> tuple[int, int]:
    """For a CUDA device. What torch's allocator holds without using counts as free."""
    free, total = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device), total
