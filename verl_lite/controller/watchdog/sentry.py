"""Run as a script beside the driver: `sentry.py SETTINGS_AS_JSON`. `driver.DriverWatch` starts it.

It is a process of its own, so it sees a stall even while the driver holds the GIL. It starts without site-packages, so
it imports the standard library alone.
"""

import contextlib
import json
import os
import re
import signal
import struct
import sys
import threading
import time
from pathlib import Path
from typing import Any

# The driver's progress counter, its step or -1, and whether it is in a slow phase.
BOARD = struct.Struct("qqq")
DUMP_STACK = signal.SIGRTMIN + 1
INTERRUPT = signal.SIGURG
# With libc's `_exit` as its handler, a signal's number becomes the exit code, and this one's is 3.
EXIT_WITH_3 = signal.SIGQUIT
POLL_S = 0.2
LONGEST_TICK_S = 1.0
PATIENCE_S = 2.5
IN_A_DEBUGGER = re.compile(r" in (interaction|cmdloop|interact|_?do_wait_suspend)$", re.MULTILINE)


class Sentry:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings = settings
        self._driver = settings["pid"]
        self._folder = Path(settings["folder"])

    def watch(self) -> None:
        seen = None
        idle_for_s = 0.0
        warned = False
        looked_at = time.monotonic()
        while os.getppid() == self._driver:
            time.sleep(POLL_S)
            before = looked_at
            looked_at = time.monotonic()
            board = BOARD.unpack((self._folder / "board").read_bytes())
            _, step, slow = board
            if board != seen:
                seen = board
                idle_for_s = 0.0
                warned = False
            elif not self._is_suspended():
                idle_for_s += min(looked_at - before, LONGEST_TICK_S)
            key, warn_after, limit = self._settings["limits"][slow]
            if idle_for_s < (limit if warned else warn_after):
                continue
            message = f"The driver has made no progress for {idle_for_s:.0f} s."
            stack = self._stack()
            if IN_A_DEBUGGER.search(stack):
                seen = None
            elif warned:
                advice = f"If this work is slow but healthy, raise watchdog.{key}, or call report_progress() in it."
                return self._fail(f"{message}\n{advice}", stack, step)
            else:
                warned = True
                self._tell(warning=f"{message} The run fails at {limit:g} s (watchdog.{key}). It is at:\n{stack}")

    def _fail(self, message: str, stack: str, step: int) -> None:
        failure = self._settings["failure"] | {"message": message, "step": None if step < 0 else step}
        failure["stacks"] = {"driver": stack}
        self._tell(failure=failure)
        path = Path(self._settings["report"])
        with contextlib.suppress(OSError):  # A driver that answers writes it again.
            path.with_name(".stalled.part").write_text(json.dumps(failure, indent=2))
            path.with_name(".stalled.part").replace(path)
        deadline = time.monotonic() + PATIENCE_S
        while os.getppid() == self._driver and not (self._settings["may_exit"] and time.monotonic() > deadline):
            os.kill(self._driver, INTERRUPT)
            time.sleep(POLL_S)
        if os.getppid() == self._driver:
            # The write is in a thread because stderr may be the very pipe that is full.
            report = f"\nStack of the driver:\n{stack}\n\nThe run failed (stalled): pid {self._driver}\n{message}\n"
            writer = threading.Thread(target=os.write, args=(2, report.encode()), daemon=True)
            writer.start()
            writer.join(0.3)
            os.kill(self._driver, EXIT_WITH_3)

    def _tell(self, **message: Any) -> None:
        print(json.dumps(message), flush=True)

    def _is_suspended(self) -> bool:
        stat = Path(f"/proc/{self._driver}/stat").read_text()
        state = stat.rpartition(")")[2].split()[0]  # The state follows the command's name, which may hold anything.
        return state in "Tt"

    def _stack(self) -> str:
        """The stack of the thread that trains, in the order of a traceback."""
        os.truncate(self._folder / "stack", 0)
        os.kill(self._driver, DUMP_STACK)
        time.sleep(POLL_S)
        threads = (self._folder / "stack").read_text(errors="replace").split("\n\n")
        ours = next((dump for dump in threads if self._settings["thread"] in dump), threads[0])
        return "\n".join(line for line in reversed(ours.splitlines()) if line.startswith("  File "))


if __name__ == "__main__":
    for ignored in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):  # A scheduler signals every process of a job.
        signal.signal(ignored, signal.SIG_IGN)
    with contextlib.suppress(OSError):  # The driver has ended.
        Sentry(json.loads(sys.argv[1])).watch()
