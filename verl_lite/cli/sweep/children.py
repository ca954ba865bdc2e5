"""Starts a sweep's processes one at a time, and passes stop signals on to them."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP)
CHILD = "verl_lite.cli.sweep.child"


class Children:
    """`stop_signal` is the first that came. No process is started after it."""

    def __init__(self) -> None:
        self.stop_signal: int | None = None
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
        # What nohup ignores stays ignored.
        heard = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
        previous = {number: signal.signal(number, self._pass_on) for number in heard}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def run(self, task: Literal["check", "train"], work: Any, env: Mapping[str, str] = os.environ) -> tuple[int, Any]:
        """Returns the exit code and the task's answer. The config travels whole, so what was checked is what runs."""
        with tempfile.TemporaryFile() as request, tempfile.TemporaryFile() as answer:
            pickle.dump((sys.path, work), request)
            request.seek(0)
            descriptors = request.fileno(), answer.fileno()
            command = [sys.executable, "-m", CHILD, task, *map(str, (os.getpid(), *descriptors))]
            # In the sweep's process group it would get each signal twice, and the second means not to save.
            process = subprocess.Popen(command, pass_fds=descriptors, start_new_session=True, env=env)
            missed, self._process = self.stop_signal, process
            if missed:
                process.send_signal(missed)
            code, self._process = process.wait(), None
            answer.seek(0)
            return code, pickle.load(answer) if code == 0 and task == "check" else None

    def _pass_on(self, number: int, _frame: object) -> None:
        self.stop_signal = self.stop_signal or number
        if self._process:
            self._process.send_signal(number)
