"""The driver's handle on one reward process. Reads and writes never block, whatever the process does."""

import contextlib
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from verl_lite.reward.function import FunctionSpec
from verl_lite.reward.results import Outcome
from verl_lite.reward.worker import HEADER_BYTES, STACK_SIGNAL, frame

# With the driver's import path, the user's file imports whatever it could import in the driver.
PROGRAM = "import sys; sys.path[:] = sys.argv[4:]; from verl_lite.reward.worker import main; main()"
PACKAGE_ROOT = Path(__file__).parents[2]
MAX_OVERLAP = 128


class RewardProcess:
    def __init__(self, spec: FunctionSpec, env: dict[str, str] | None) -> None:
        self.ready = False
        self.takes_ground_truth = False
        self.unusable: str | None = None
        self.import_seconds = 0.0
        self.seconds: dict[int, float] = {}  # What each unanswered call has used of its time limit.
        self.running: int | None = None
        self.abandoned: set[int] = set()  # Calls that ran out of time here.
        self.outbox = bytearray(frame(spec))
        self._inbox = bytearray()
        self._unstarted: set[int] = set()
        self._hung_up = False
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self.socket, their_socket = socket.socketpair()
        self.socket.setblocking(False)
        their_socket.setblocking(True)
        their_lifeline, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")
        with their_socket, os.fdopen(their_lifeline, "rb"):
            descriptors = (their_socket.fileno(), their_lifeline, self._stacks.fileno())
            command = [sys.executable, "-u", "-c", PROGRAM, *map(str, [*descriptors, *sys.path, PACKAGE_ROOT])]
            # Its own session hides it from the terminal's signals, and lets one kill reach its children.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True, env=env
            )
        self.pid = self._process.pid

    @property
    def room(self) -> int:
        """How many more calls it takes now. It takes any only when it has none, or all of them await."""
        waiting = not self.seconds or (self.running is None and not self._unstarted)
        return MAX_OVERLAP - len(self.seconds) if self.ready and waiting and not self.abandoned else 0

    @property
    def has_ended(self) -> bool:
        return self._hung_up or self._process.poll() is not None

    def assign(self, calls: dict[int, tuple[Any, ...]]) -> None:
        # Pickled one by one, so a function that edits `extra_info` does not edit another response's.
        self.outbox += frame([(call, pickle.dumps(arguments)) for call, arguments in calls.items()])
        self.seconds |= dict.fromkeys(calls, 0.0)
        self._unstarted.update(calls)

    def charge(self, seconds: float) -> None:
        """A call's clock stands still while it is queued and while another call holds the main thread."""
        if not self.ready:
            self.import_seconds += seconds
        for call in self.suspects():
            self.seconds[call] += seconds

    def suspects(self) -> list[int]:
        if self.running in self.seconds:
            return [self.running]
        return [call for call in self.seconds if call not in self._unstarted] or list(self.seconds)[:1]

    def abandon(self, call: int) -> None:
        del self.seconds[call]
        self.abandoned.add(call)

    def exchange(self) -> Iterator[tuple[int, list[Outcome]]]:
        """Send and receive what the socket allows, and yield the calls that were answered."""
        for event, call, detail in self._messages():
            if event == "ready":
                self.ready, self.takes_ground_truth = True, detail
            elif event == "unusable":
                self.unusable = detail
            elif event in ("running", "idle"):
                self.running = call
                self._unstarted.discard(call)
            elif self.seconds.pop(call, None) is not None:
                yield call, detail

    def _messages(self) -> Iterator[Any]:
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self.outbox:
                del self.outbox[: self.socket.send(self.outbox)]
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(ConnectionError):
                while data := self.socket.recv(1 << 16):
                    self._inbox += data
            self._hung_up = True
        while len(self._inbox) >= (end := HEADER_BYTES + int.from_bytes(self._inbox[:HEADER_BYTES])):
            yield pickle.loads(self._inbox[HEADER_BYTES:end])
            del self._inbox[:end]

    def describe_end(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        code = self._process.returncode
        if code is None:
            return "closed its connection to the driver"
        if code >= 0:
            return f"ended its process with exit code {code}"
        hint = ", which often means that memory ran out" if code == -signal.SIGKILL else ""
        return f"died of {self.signal_name}{hint}{self._read_stack()}"

    @property
    def signal_name(self) -> str | None:
        code = self._process.returncode or 0
        return {known.value: known.name for known in signal.Signals}.get(-code, f"signal {-code}") if code < 0 else None

    def dump_stack(self) -> str:
        self._process.send_signal(STACK_SIGNAL)
        time.sleep(0.1)
        return self._read_stack()

    def _read_stack(self) -> str:
        """The frames under the worker's own, innermost last as in a traceback."""
        lines = os.pread(self._stacks.fileno(), 1 << 16, 0).decode(errors="replace").splitlines()
        frames = []
        for line in (line for line in lines if line.startswith("  File")):
            if "verl_lite/reward/worker.py" in line:
                break
            if "verl_lite/reward/function.py" not in line and "<frozen importlib" not in line:
                frames.append(line)
        return "\n".join([", at:", *reversed(frames)]) if frames else ""

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in the kernel, as on a dead network disk.
            self._process.wait(2)
        for resource in (self.socket, self._lifeline, self._stacks):
            resource.close()
