"""Watches the driver itself, which a user's estimator or a blocked stdout can hang."""

import ctypes
import faulthandler
import json
import mmap
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import FrameType

from verl_lite.config.schema import WatchdogConfig
from verl_lite.controller.watchdog import sentry
from verl_lite.controller.watchdog.monitor import warn_without_waiting
from verl_lite.errors import Failure, RunFailedError
from verl_lite.utils import progress

# Code that catches everything is interrupted again after this long.
REPEAT_S = 10
# The positions in `sentry.BOARD` that follow the progress counter.
STEP_FIELD = 1
SLOW_FIELD = 2


class _Stalled(BaseException):
    """The interrupt of a stalled driver. As a BaseException, it passes through the user's `except Exception`."""


class DriverWatch:
    """A stall raises `RunFailedError` out of `watching`. Waiting for workers or rewards reports progress."""

    # The command line sets this: a driver that cannot be interrupted is then ended with exit code 3.
    may_exit = False

    def __init__(self, config: WatchdogConfig) -> None:
        self._config = config
        self._board: mmap.mmap | bytearray = bytearray(sentry.BOARD.size)
        self._failure: Failure | None = None
        self._interrupted_at = -float(REPEAT_S)

    @contextmanager
    def watching(self, report: Path) -> Iterator[None]:
        """The sentry writes failure.json to `report`, in case this process no longer can."""
        self._failure = None
        self._thread = threading.current_thread()
        try:
            with ExitStack() as cleanup:
                self._start(cleanup, report)
                yield
        except _Stalled:
            assert self._failure is not None
            raise RunFailedError(self._failure) from None

    def at_step(self, step: int | None) -> None:
        self._set(STEP_FIELD, -1 if step is None else step)

    @contextmanager
    def slow(self) -> Iterator[None]:
        """In the block, the limit is that of the start-up."""
        self._set(SLOW_FIELD, 1)
        try:
            yield
        finally:
            self._set(SLOW_FIELD, 0)

    def _set(self, field: int, value: int) -> None:
        progress.COUNTER.pack_into(self._board, field * progress.COUNTER.size, value)

    def _start(self, cleanup: ExitStack, report: Path) -> None:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="verl_lite-driver-")))
        (folder / "board").write_bytes(sentry.BOARD.pack(0, -1, 0))
        with (folder / "board").open("r+b") as file:
            self._board = mmap.mmap(file.fileno(), 0)
        cleanup.enter_context(progress.published_to(self._board))
        on_main = self._thread is threading.main_thread()
        stack_file = cleanup.enter_context((folder / "stack").open("a"))
        faulthandler.register(sentry.DUMP_STACK, stack_file, all_threads=not on_main)
        # Unregistering would bring back the default action, and a late signal would then end the process.
        cleanup.callback(faulthandler.register, sentry.DUMP_STACK, _NOWHERE, all_threads=False)
        if on_main:
            outer_handler = signal.signal(sentry.INTERRUPT, self._on_interrupt)
            cleanup.callback(signal.signal, sentry.INTERRUPT, outer_handler)
        self._start_sentry(cleanup, folder, report)

    def _start_sentry(self, cleanup: ExitStack, folder: Path, report: Path) -> None:
        config = self._config
        slow_limit = config.startup_timeout_s + config.cluster_timeout_s
        limits = {"stall_timeout_s": config.stall_timeout_s, "startup_timeout_s": slow_limit}
        settings = {
            "pid": os.getpid(),
            "thread": f"{self._thread.ident:016x}",
            "folder": str(folder),
            "report": str(report),
            "limits": [(key, config.warning_time(limit), limit) for key, limit in limits.items()],
            "failure": Failure("stalled", "", host=socket.gethostname(), pid=os.getpid()).to_dict(),
            "may_exit": self.may_exit,
        }
        if self.may_exit:
            libc = ctypes.CDLL(None)
            libc.signal(sentry.EXIT_WITH_3, libc._exit)
        command = [sys.executable, "-I", "-S", sentry.__file__, json.dumps(settings)]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, start_new_session=True)
        cleanup.callback(process.wait)
        cleanup.callback(process.kill)
        threading.Thread(target=self._listen, args=(process,), name="driver-watch", daemon=True).start()

    def _listen(self, process: "subprocess.Popen[bytes]") -> None:
        assert process.stdout is not None
        with process.stdout as lines:
            for message in map(json.loads, lines):
                if "warning" in message:
                    warn_without_waiting(message["warning"])
                    continue
                self._failure = Failure(**message["failure"])
                if self._thread is not threading.main_thread():  # Signal handlers run on the main thread alone.
                    thread = ctypes.c_ulong(self._thread.ident or 0)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Stalled))

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._failure and time.monotonic() - self._interrupted_at > REPEAT_S:
            self._interrupted_at = time.monotonic()
            raise _Stalled


_NOWHERE = os.open(os.devnull, os.O_WRONLY)
