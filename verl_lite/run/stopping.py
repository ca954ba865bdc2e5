"""SIGTERM and SIGUSR1 ask for a checkpoint at the next step boundary. A second signal does not wait."""

import logging
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from verl_lite.errors import StoppedError

log = logging.getLogger("verl_lite")


class StopRequest:
    def __init__(self) -> None:
        self.signal_number: int | None = None
        self.can_save = False

    @contextmanager
    def listening(self) -> Iterator[None]:
        numbers = (signal.SIGTERM, signal.SIGUSR1) if threading.current_thread() is threading.main_thread() else ()
        previous = {number: signal.signal(number, self._on_signal) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)

    def _on_signal(self, number: int, _frame: object) -> None:
        if number == signal.SIGTERM and self.signal_number and self.can_save and "SLURM_JOB_ID" in os.environ:
            return  # It comes from Slurm and again from the job's script, and Slurm sends SIGKILL when time is up.
        is_first = self.signal_number is None
        self.signal_number = number
        if not (is_first and self.can_save):
            raise StoppedError(number, "Nothing more was saved.")
        log.info(f"Got {signal.Signals(number).name}: saving after this step. A second signal stops at once.")
