"""The files through which a worker can be seen while it holds the GIL, is stopped, or is dead."""

import faulthandler
import mmap
import pickle
import re
import signal
import struct
import zlib
from pathlib import Path

from verl_lite.controller.watchdog.observations import NO_COLLECTIVES, CollectiveLog
from verl_lite.utils import progress

DUMP_STACK = signal.SIGUSR2
FATAL_SIGNALS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
BOARD_BYTES = 1 << 16
# After the progress counter: the length and checksum of a pickled CollectiveLog.
FRAME = struct.Struct("II")
LOG_START = progress.COUNTER.size + FRAME.size
PLUMBING = re.compile(r"/ray/|/verl_lite/controller/|/torch/nn/modules/module\.py|/torch/utils/_contextlib\.py")


class Board:
    """The worker's side."""

    def __init__(self, folder: Path, rank: int) -> None:
        self._crash_file = (folder / f"{rank}.crash").open("w")
        self._stack_file = (folder / f"{rank}.stack").open("a")
        faulthandler.disable()
        for fatal in FATAL_SIGNALS:
            signal.signal(fatal, signal.SIG_DFL)  # Ray's handlers delay the death to print a C++ trace.
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)  # A scheduler's warning is for the driver.
        faulthandler.enable(self._crash_file, all_threads=False)
        faulthandler.register(DUMP_STACK, self._stack_file, all_threads=False)
        with (folder / f"{rank}.board").open("w+b") as file:
            file.write(bytes(BOARD_BYTES))
            file.flush()
            self._memory = mmap.mmap(file.fileno(), BOARD_BYTES)
        progress.publish_to(self._memory)

    def post(self, log: CollectiveLog) -> None:
        payload = pickle.dumps(log)
        if LOG_START + len(payload) > BOARD_BYTES:
            payload = pickle.dumps(NO_COLLECTIVES)  # Knowing nothing proves nothing, and the deadline still holds.
        header = FRAME.pack(len(payload), zlib.crc32(payload))
        self._memory[progress.COUNTER.size : LOG_START + len(payload)] = header + payload


def read_board(folder: Path, rank: int) -> tuple[int, CollectiveLog | None]:
    """The progress count and the log, which is None where it was caught half written."""
    try:
        content = (folder / f"{rank}.board").read_bytes()
        length, checksum = FRAME.unpack_from(content, progress.COUNTER.size)
    except (FileNotFoundError, struct.error):
        return 0, None
    payload = content[LOG_START : LOG_START + length]
    is_whole = length > 0 and zlib.crc32(payload) == checksum
    log = pickle.loads(payload) if is_whole else None
    (count,) = progress.COUNTER.unpack_from(content)
    return count, log


def read_stack(path: Path) -> str:
    """faulthandler's dump in the order of a traceback, without the frames that every call has."""
    lines = path.read_text(errors="replace").splitlines() if path.exists() else []
    frames = [line for line in reversed(lines) if line.lstrip().startswith("File ")]
    return "\n".join([frame for frame in frames if not PLUMBING.search(frame)] or frames[-1:])
