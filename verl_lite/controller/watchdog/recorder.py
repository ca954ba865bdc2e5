"""Records each collective before it is issued.

torch's flight recorder lives in the worker's own memory. It is lost when a size mismatch aborts the worker, and
cannot be read while the GIL is held, so we wrap the functions of `torch.distributed`, which FSDP calls too.
"""

import contextlib
import functools
import inspect
import re
import sys
import threading
import time
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any

from verl_lite.controller.watchdog.board import Board
from verl_lite.controller.watchdog.device import DeviceQueue
from verl_lite.controller.watchdog.observations import Collective, CollectiveLog, Group
from verl_lite.utils.progress import report_progress

REMEMBERED = 8
QUIET_S = 1.0
# Function: (the operation, whether its first tensor is the same size on all ranks, whether it waits for all ranks).
RECORDED = {
    "all_reduce": ("all_reduce", True, True),
    "all_gather_single": ("all_gather", True, True),
    "all_gather_into_tensor": ("all_gather", True, True),
    "all_gather": ("all_gather", False, True),
    "reduce_scatter_single": ("reduce_scatter", True, True),
    "reduce_scatter_tensor": ("reduce_scatter", True, True),
    "reduce_scatter": ("reduce_scatter", False, True),
    "all_to_all_single": ("all_to_all", True, True),
    "all_to_all": ("all_to_all", False, True),
    "barrier": ("barrier", False, True),
    "broadcast": ("broadcast", True, False),
    "reduce": ("reduce", True, False),
    "gather": ("gather", True, False),
    "scatter": ("scatter", True, False),
}


class CollectiveRecorder:
    def __init__(self, board: Board) -> None:
        self._board = board
        self._recent: dict[Group, tuple[Collective, ...]] = {}
        self._groups: dict[Any, Group] = {}
        self._main = threading.current_thread()
        self._local = threading.local()
        self._lock = threading.RLock()
        self._device = DeviceQueue()
        self._blocked_in: Group | None = None
        self._unreached: dict[Group, int] = {}
        self._issued_at = 0.0

    def log(self) -> CollectiveLog:
        others = frozenset(_name_of(thread) for thread in threading.enumerate() if thread is not self._main)
        with self._lock:
            return CollectiveLog(dict(self._recent), threads=others)

    def install(self) -> None:
        import torch
        import torch.distributed as dist

        # On CUDA, backward would run on a thread of autograd's, and a stack would show no more than `backward()`.
        torch.autograd.set_multithreading_enabled(False)
        for name, traits in RECORDED.items():
            if hasattr(dist, name):
                wrapper = self._wrap(getattr(dist, name), *traits)
                setattr(dist, name, wrapper)
                setattr(dist.distributed_c10d, name, wrapper)

    def follow_the_device(self) -> None:
        self._device.avoid_captures()
        threading.Thread(target=self._poll_the_device, name="device-queue", daemon=True).start()

    def _wrap(self, function: Callable[..., Any], operation: str, sized: bool, waits: bool) -> Callable[..., Any]:
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            group = None if getattr(self._local, "inside", False) else self._group(given.get("group"))
            if group is None:
                return function(*args, **kwargs)
            tensor = given.get(names[0])
            on_main = threading.current_thread() is self._main
            even = sized and given.get("output_split_sizes") is None and tensor is not None
            # NCCL only enqueues, and another thread does not hold the rank up, so neither proves that it waits.
            blocks = on_main and waits and not given.get("async_op") and _is_filled_on_cpu(tensor, operation)
            with self._lock:
                self._append(group, f"{operation} of {_size(tensor)}" if even else operation, on_main)
                self._device.note(group, tensor)
                self._unreached = {}
                self._issued_at = time.monotonic()
                self._post(group if blocks else self._blocked_in)
            self._local.inside = True
            try:
                return function(*args, **kwargs)
            finally:
                self._local.inside = False
                report_progress()
                if blocks:
                    self._post(None)

        return recorded

    def _post(self, blocked_in: Group | None) -> None:
        with self._lock:
            self._blocked_in = blocked_in
            self._board.post(CollectiveLog(self._recent, blocked_in, self._unreached))

    def _poll_the_device(self) -> None:
        """The device is asked only once the host has gone quiet, so a healthy step never pays for it."""
        while True:
            time.sleep(QUIET_S / 2)
            with self._lock, contextlib.suppress(RuntimeError):  # The main thread reports the device's errors.
                if time.monotonic() - self._issued_at <= QUIET_S:
                    continue
                unreached = self._device.unreached()
                if unreached != self._unreached:
                    if self._unreached:
                        report_progress()
                    self._unreached = unreached
                    self._post(self._blocked_in)

    def _group(self, process_group: Any) -> Group | None:
        import torch.distributed as dist

        process_group = process_group or dist.group.WORLD
        if process_group not in self._groups:
            try:
                ranks = tuple(dist.get_process_group_ranks(process_group))
                self._groups[process_group] = Group(process_group.group_name, ranks)
            except (KeyError, ValueError, AttributeError):  # Not a member, or a group that torch does not track.
                return None
        group = self._groups[process_group]
        return group if len(group.ranks) > 1 else None

    def _append(self, group: Group, signature: str, on_main: bool) -> None:
        recent = self._recent.get(group, ())
        number = recent[-1].number if recent else 0
        digest = recent[-1].digest if recent else 0
        thread = "" if on_main else _name_of(threading.current_thread())
        collective = Collective(number + 1, signature, _call_site(), zlib.crc32(signature.encode(), digest), thread)
        self._recent[group] = (*recent[1 - REMEMBERED :], collective)


def _name_of(thread: threading.Thread) -> str:
    """The thread's name without its digits, which is the same on every rank."""
    return re.sub(r"\d", "", thread.name) or "unnamed"


def _size(tensor: Any) -> str:
    return f"{tensor.numel()} x {str(tensor.dtype).removeprefix('torch.')}"


def _is_filled_on_cpu(tensor: Any, operation: str) -> bool:
    import torch

    if operation == "barrier":
        return not torch.cuda.is_initialized()
    tensors = tensor if isinstance(tensor, list) else [tensor]
    return all(isinstance(one, torch.Tensor) and one.is_cpu and one.numel() > 0 for one in tensors)


def _call_site() -> str:
    """The nearest frame outside torch and this file."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and ("/torch/" in frame.f_code.co_filename or frame.f_code.co_filename == __file__):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno} in {frame.f_code.co_name}"
