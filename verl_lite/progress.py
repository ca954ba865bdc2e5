"""A worker's sign of life. The watchdog fails a run in which no rank reports progress for too long."""

import struct
from mmap import mmap

COUNTER = struct.Struct("q")
_board: mmap | bytearray = bytearray(COUNTER.size)


def report_progress() -> None:
    """Call this from any loop that may run for long without a collective."""
    COUNTER.pack_into(_board, 0, COUNTER.unpack_from(_board)[0] + 1)


def publish_to(board: mmap) -> None:
    """Count in the first bytes of shared memory, where another process reads them without our GIL."""
    global _board
    _board = board
