"""Run as a script beside a private Ray: `janitor.py FOLDER`. It waits on stdin, and then ends what is left of that Ray.

Ray's agents outlive a driver that a signal ended by over a minute. Every process of this Ray, and no other, has FOLDER
in its `VERL_LITE_RAY` variable. The script starts without site-packages, so it imports the standard library alone.
"""

import contextlib
import os
import shutil
import signal
import sys
from pathlib import Path

MARK = "VERL_LITE_RAY"


def sweep(folder: str) -> None:
    entry = os.fsencode(f"{MARK}={folder}")
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended, or is another user's.
            if entry in (process / "environ").read_bytes().split(b"\0"):
                os.kill(int(process.name), signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP):
        signal.signal(ignored, signal.SIG_IGN)
    sys.stdin.buffer.readline()
    sweep(sys.argv[1])
