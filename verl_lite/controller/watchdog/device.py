"""How far a GPU is behind its host. NCCL only queues a collective, so having issued one says little of the device."""

import threading
from collections import deque
from typing import Any

from verl_lite.controller.watchdog.observations import Group

# A host that is further ahead than this counts as this far ahead.
MOST_MARKS = 1024


class DeviceQueue:
    """Before each collective on a GPU, an event goes into the stream. The device has reached those that are done."""

    def __init__(self) -> None:
        self._marks: dict[Group, deque[Any]] = {}
        self._is_capturing = False
        self._querying = threading.Lock()

    def note(self, group: Group, tensor: Any) -> None:
        event = mark_stream(tensor)
        if event is not None:
            self._marks.setdefault(group, deque(maxlen=MOST_MARKS)).append(event)

    def unreached(self) -> dict[Group, int]:
        """For each group, the collectives that were issued and that the device has not yet come to."""
        with self._querying:
            if self._is_capturing:
                return {}  # A capture starts by waiting for the device.
            for marks in self._marks.values():
                while marks and marks[0].query():
                    marks.popleft()
        return {group: len(marks) for group, marks in self._marks.items() if marks}

    def avoid_captures(self) -> None:
        """A query from any thread spoils a CUDA graph that is being captured in the default mode, as vLLM's are."""
        import torch

        graph: Any = torch.cuda.CUDAGraph
        begin = graph.capture_begin
        end = graph.capture_end

        def capture_begin(*args: Any, **kwargs: Any) -> None:
            with self._querying:
                begin(*args, **kwargs)
                self._is_capturing = True

        def capture_end(*args: Any, **kwargs: Any) -> None:
            try:
                end(*args, **kwargs)
            finally:
                self._is_capturing = False

        graph.capture_begin = capture_begin
        graph.capture_end = capture_end


def mark_stream(tensor: Any) -> Any:
    """An event in the current stream, or None where the collective runs on the host or is being captured."""
    import torch

    tensor = tensor[0] if isinstance(tensor, list) and tensor else tensor
    if not getattr(tensor, "is_cuda", False) or torch.cuda.is_current_stream_capturing():
        return None
    event = torch.cuda.Event()
    event.record()
    return event
