"""A sign of life. The watchdog fails a run in which the driver, or every rank, reports none for too long."""

import struct
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from mmap import mmap

LONGEST_COMPILE_S = 900
COUNTER = struct.Struct("q")
_boards: list[mmap] = []


def report_progress() -> None:
    """Call this from any loop that may run for long without a collective."""
    for board in _boards:
        COUNTER.pack_into(board, 0, COUNTER.unpack_from(board)[0] + 1)


def publish_to(board: mmap) -> None:
    """Count in the first bytes of shared memory, where another process reads them without our GIL."""
    _boards.append(board)


@contextmanager
def published_to(board: mmap) -> Iterator[None]:
    publish_to(board)
    try:
        yield
    finally:
        _boards.remove(board)


@contextmanager
def compiling() -> Iterator[None]:
    """A compiler reports nothing, so a thread does for it. The thread gives up in the end, in case it hangs."""
    done = threading.Event()

    def report_meanwhile() -> None:
        deadline = time.monotonic() + LONGEST_COMPILE_S
        while not done.wait(0.2) and time.monotonic() < deadline:
            report_progress()

    threading.Thread(target=report_meanwhile, name="compiling", daemon=True).start()
    try:
        yield
    finally:
        done.set()
