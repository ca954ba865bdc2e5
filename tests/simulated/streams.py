"""Streams, events and captures. Work is done at once, but it counts as done only for those who waited for it.

Each stream has a vector clock: for every stream, how much of that stream's work it has waited for.
"""

import threading
import weakref
from contextlib import contextmanager
from itertools import count

import torch

_numbers = count()
_streams = weakref.WeakSet()


class Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream = next(_numbers)
        self.clock = {self.cuda_stream: 0}
        self.device = torch.device("cuda", 0)
        self.device_index = 0
        _streams.add(self)

    def learn(self, clock):
        for stream, tick in clock.items():
            if self.clock.get(stream, 0) < tick:
                self.clock[stream] = tick

    def wait_event(self, event):
        self.learn(event.clock)

    def wait_stream(self, other):
        self.learn(other.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self):
        host_waits(self.clock, "Stream.synchronize")


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self.clock = {}

    def record(self, stream=None):
        self.clock = dict((stream or state.current).clock)

    def wait(self, stream=None):
        (stream or state.current).wait_event(self)

    def synchronize(self):
        host_waits(self.clock, "Event.synchronize")

    def query(self):
        refuse_in_a_capture("Event.query")
        return True


class Capture:
    """`work` repeats what was launched. `undo` takes back its effects, since a real capture runs nothing."""

    def __init__(self, error_mode):
        self.error_mode = error_mode
        self.thread = threading.current_thread()
        self.stream = state.current
        self.work = []
        self.undo = []
        self.spoiled_by = None


class State:
    def __init__(self):
        self.host = Stream()
        self.default = Stream()
        self.current = self.default
        self.capture = None
        self.sync_debug_mode = 0


state = State()


@contextmanager
def use_stream(stream):
    before = state.current
    state.current = stream or before
    try:
        yield
    finally:
        state.current = before


def synchronize(device=None):
    for stream in list(_streams):
        host_waits(stream.clock, "torch.cuda.synchronize")


def host_waits(clock, what):
    refuse_in_a_capture(what)
    if state.sync_debug_mode in (2, "error"):
        raise RuntimeError(f"called a synchronizing CUDA operation: {what}")
    state.host.learn(clock)


def refuse_in_a_capture(what):
    """In the global mode, another thread's call spoils the capture too."""
    capture = state.capture
    if capture and (capture.error_mode == "global" or capture.thread is threading.current_thread()):
        capture.spoiled_by = what
        raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing: {what}")


def access(stream, read, written, what):
    """Check and note one piece of work. `read` and `written` hold its tensors' extents."""
    me = stream.cuda_stream
    stream.learn(state.host.clock)  # Work is launched after all that the host has waited for.
    stream.clock[me] += 1
    uses = [(*extent, False) for extent in read] + [(*extent, True) for extent in written]
    for memory, start, stop, writes in uses:
        for other, their_uses in memory.uses.items():
            waited_for = stream.clock.get(other, 0)
            if other == me or memory.last_tick[other] <= waited_for:
                continue
            for (their_start, their_stop, they_write), (tick, their_work) in their_uses.items():
                if tick > waited_for and (writes or they_write) and start < their_stop and their_start < stop:
                    where = "the host" if stream is state.host else f"stream {me}"
                    raise RuntimeError(f"{what} on {where} did not wait for {their_work} on stream {other}")
    for memory, start, stop, writes in uses:
        memory.uses.setdefault(me, {})[start, stop, writes] = stream.clock[me], what
        memory.last_tick[me] = stream.clock[me]
