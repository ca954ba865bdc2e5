"""Run as a script between Ray and a worker: `keeper.py FOLDER RANK WORKER_ARGUMENTS...`.

Only a parent learns which signal ended a process, and Ray does not pass that on.
It starts without site-packages, so it imports the standard library alone.
"""

import contextlib
import ctypes
import os
import signal
import sys
import time

PR_SET_PDEATHSIG = 1


def write_whole(path: str, text: str) -> None:
    with contextlib.suppress(OSError):  # The driver removes the folder when it is done.
        with open(f"{path}.part", "w") as file:
            file.write(text)
        os.rename(f"{path}.part", path)


def keep(folder: str, rank: str, arguments: list[str]) -> int:
    raylet = os.getppid()
    worker = os.fork()
    if worker == 0:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        os.execv(sys.executable, [sys.executable, *arguments])

    def end_an_orphan(*_: object) -> None:
        if os.getppid() != raylet:
            with contextlib.suppress(ProcessLookupError):
                os.kill(worker, signal.SIGKILL)

    signal.signal(signal.SIGALRM, end_an_orphan)
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(ignored, signal.SIG_IGN)
    write_whole(f"{folder}/{rank}.pid", str(worker))
    status = os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1])
    signal.setitimer(signal.ITIMER_REAL, 0)
    write_whole(f"{folder}/{rank}.exit", f"{time.time()} {status} {int(os.getppid() != raylet)}")
    return status if status >= 0 else 128 - status


if __name__ == "__main__":
    sys.exit(keep(sys.argv[1], sys.argv[2], sys.argv[3:]))
