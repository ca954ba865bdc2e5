"""Records each collective before it is issued.

torch's flight recorder lives in the worker's own memory. It is lost when a size mismatch aborts the worker, and
cannot be read while the GIL is held, so we wrap the functions of `torch.distributed`, which FSDP calls too.
"""

import functools
import inspect
import sys
import threading
import zlib
from collections.abc import Callable
from types import FrameType
from typing import Any

from verl_lite.controller.watchdog.board import Board
from verl_lite.controller.watchdog.observations import Collective, CollectiveLog, Group
from verl_lite.progress import report_progress

REMEMBERED = 8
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
        self._thread = threading.get_ident()
        self._inside = False

    def log(self) -> CollectiveLog:
        return CollectiveLog(dict(self._recent))

    def install(self) -> None:
        import torch.distributed as dist

        for name, traits in RECORDED.items():
            if hasattr(dist, name):
                wrapper = self._wrap(getattr(dist, name), *traits)
                setattr(dist, name, wrapper)
                setattr(dist.distributed_c10d, name, wrapper)

    def _wrap(self, function: Callable[..., Any], operation: str, sized: bool, waits: bool) -> Callable[..., Any]:
        names = list(inspect.signature(function).parameters)

        @functools.wraps(function)
        def recorded(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            watched = not self._inside and threading.get_ident() == self._thread
            group = self._group(given.get("group")) if watched else None
            if group is None:
                return function(*args, **kwargs)
            tensor = given.get(names[0])
            even = sized and given.get("output_split_sizes") is None and tensor is not None
            self._append(group, f"{operation} of {_size(tensor)}" if even else operation)
            # NCCL only enqueues, so being inside its call proves nothing.
            blocks = waits and not given.get("async_op") and _is_filled_on_cpu(tensor, operation)
            self._board.post(CollectiveLog(self._recent, group if blocks else None))
            self._inside = True
            try:
                return function(*args, **kwargs)
            finally:
                self._inside = False
                report_progress()
                if blocks:
                    self._board.post(CollectiveLog(self._recent))

        return recorded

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

    def _append(self, group: Group, signature: str) -> None:
        recent = self._recent.get(group, ())
        number, digest = (recent[-1].number, recent[-1].digest) if recent else (0, 0)
        collective = Collective(number + 1, signature, _call_site(), zlib.crc32(signature.encode(), digest))
        self._recent[group] = (*recent[1 - REMEMBERED :], collective)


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
