"""The driver's handle on one supervised process. Reads and writes never block, whatever the process does."""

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

import psutil

from verl_lite.supervisor.calls import CallFailedError, Program, Session
from verl_lite.supervisor.worker import CANCEL, HEADER_BYTES, OUR_FILES, SHOW_STACK, STACK_SIGNAL, frame

# With the driver's import path, the user's file imports whatever it could import in the driver.
PROGRAM = "import sys; sys.path[:] = sys.argv[4:]; from verl_lite.supervisor.worker import main; main()"
PACKAGE_ROOT = Path(__file__).parents[2]
REAPER = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py"))]
SILENCE_S = 0.5  # A process with threads at work that says nothing for this long is held up by one of them.
BUSY_SHARE = 0.05
STACK_WAIT_S = 1.0


class UserProcess:
    """Calls are known by number. A private process serves one call or one session at a time.

    A process that `is_draining` gets no new sessions, and ends when it has nothing left to do.
    """

    def __init__(self, program: Program, env: dict[str, str] | None, is_private: bool) -> None:
        self.is_private = is_private
        self.ready = False
        self.is_draining = False
        self.facts: Any = None
        self.unusable: str | None = None
        self.import_seconds = 0.0
        self.seconds: dict[int, float] = {}  # What each unanswered call has used of its time limit.
        self.sessions: set[Session] = set()
        self.abandoned: set[int] = set()  # Calls that ran out of time here.
        self.outbox = bytearray()
        self._program = frame(program)
        self._cancelled: set[int] = set()
        self._running: int | None = None  # The call that has the main thread.
        self._thread_of: dict[int, int] = {}
        self._silent_s = 0.0
        self._usage: dict[int, float] = {}  # Each thread's CPU seconds at the time when the process fell silent.
        self._unsent: list[tuple[int, bytes | str]] = []
        self._inbox = bytearray()
        self._unstarted: set[int] = set()
        self._hung_up = False
        self._stacks = tempfile.TemporaryFile()  # noqa: SIM115
        self._stacks_read = 0

        self.socket, their_socket = socket.socketpair()
        self.socket.setblocking(False)
        their_socket.setblocking(True)
        their_lifeline, lifeline = os.pipe()
        self._lifeline = os.fdopen(lifeline, "wb")
        with their_socket, os.fdopen(their_lifeline, "rb"):
            descriptors = (their_socket.fileno(), their_lifeline, self._stacks.fileno())
            command = [sys.executable, "-u", "-c", PROGRAM, *map(str, [*descriptors, *sys.path, PACKAGE_ROOT])]
            # A session of its own hides the reaper from the terminal's signals. It exits as its worker did.
            self._reaper = subprocess.Popen(
                [*REAPER, ",".join(map(str, descriptors)), *command],
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
                start_new_session=True,
                env=env,
            )
        # The worker stays in the reaper's process group until it has told its own pid.
        self.pid = self._reaper.pid

    @property
    def takes_calls(self) -> bool:
        """A process takes new calls only when it has none, or all of them wait for something."""
        return self.ready and (not self.seconds or (self._running is None and not self._unstarted))

    @property
    def threads_at_work(self) -> int:
        return len(self._thread_of)

    @property
    def has_ended(self) -> bool:
        return self._hung_up or self._reaper.poll() is not None

    @property
    def is_stopped(self) -> bool:
        with contextlib.suppress(psutil.Error):
            return psutil.Process(self.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    @property
    def is_spent(self) -> bool:
        """A draining process is spent when it has nothing left to do, or is held up by an abandoned call."""
        if not self.is_draining:
            return False
        return not (self.seconds or self.sessions) or self._holder() in self.abandoned

    def assign(self, call: int, payload: Any) -> None:
        # Pickled one by one, so a function that edits its arguments does not edit another call's.
        self._unsent.append((call, pickle.dumps(payload)))
        self.seconds[call] = 0.0
        self._unstarted.add(call)

    def abandon(self, call: int) -> None:
        del self.seconds[call]
        self.abandoned.add(call)
        self.is_draining = True

    def cancel(self, call: int) -> None:
        """The call is still answered, at once if it can be interrupted."""
        if call not in self._cancelled:
            self._cancelled.add(call)
            self._unsent.append((call, CANCEL))

    def charge(self, seconds: float) -> None:
        """A call's clock stands still while it is queued and while another call holds up the process."""
        if not self.ready:
            self.import_seconds += seconds
        if self._thread_of:
            self._silent_s += seconds
        if self._silent_s > SILENCE_S and not self._usage:
            self._usage = self._thread_seconds()
        holder = self._holder()
        charged = [holder] if holder is not None and holder in self.seconds else self._started()
        for call in charged:
            self.seconds[call] += seconds

    def suspects_of_death(self) -> list[int]:
        if self._running is not None and self._running in self.seconds and not self._thread_of:
            return [self._running]
        return self._started()

    def _started(self) -> list[int]:
        return [call for call in self.seconds if call not in self._unstarted] or list(self.seconds)[:1]

    def _holder(self) -> int | None:
        """The call that keeps the others from running: by holding the GIL in its thread, or the main thread."""
        if self._usage:
            used = {thread: now - self._usage.get(thread, 0) for thread, now in self._thread_seconds().items()}
            busiest = max(self._thread_of, key=lambda call: used.get(self._thread_of[call], 0))
            if used.get(self._thread_of[busiest], 0) > BUSY_SHARE * self._silent_s:
                return busiest
        return self._running

    def _thread_seconds(self) -> dict[int, float]:
        with contextlib.suppress(psutil.Error):
            return {one.id: one.user_time + one.system_time for one in psutil.Process(self.pid).threads()}
        return {}

    def send(self) -> None:
        if self._unsent:
            self.outbox += frame(self._unsent)
            self._unsent = []
        with contextlib.suppress(BlockingIOError, ConnectionError):
            while self.outbox:
                sent = self.socket.send(self.outbox)
                del self.outbox[:sent]

    def receive(self) -> Iterator[tuple[int, Any]]:
        """The calls that have been answered, each with its result or a `CallFailedError`."""
        for event, call, detail in self._messages():
            self._silent_s = 0.0
            self._usage = {}
            if event == "started":
                self.pid = detail
                self.outbox += self._program
            elif event == "ready":
                self.ready = True
                self.facts = detail
            elif event == "unusable":
                self.unusable = detail
            elif event in ("running", "idle"):
                self._running = call
                self._unstarted.discard(call)
            elif event == "thread":
                self._thread_of[call] = detail
            elif event == "thread done":
                self._thread_of.pop(call, None)
            elif self.seconds.pop(call, None) is not None:
                self._cancelled.discard(call)
                answer = CallFailedError(detail, self.pid) if event == "failed" else detail
                yield call, answer

    def _messages(self) -> Iterator[Any]:
        with contextlib.suppress(BlockingIOError):
            with contextlib.suppress(ConnectionError):
                while data := self.socket.recv(1 << 16):
                    self._inbox += data
            self._hung_up = True
        while True:
            end = HEADER_BYTES + int.from_bytes(self._inbox[:HEADER_BYTES])
            if len(self._inbox) < end:
                return
            yield pickle.loads(self._inbox[HEADER_BYTES:end])
            del self._inbox[:end]

    def describe_end(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._reaper.wait(1)
        code = self._reaper.returncode
        if code is None:
            return "closed its connection to the driver"
        if code >= 0:
            return f"ended its process with exit code {code}"
        hint = ", which often means that memory ran out" if code == -signal.SIGKILL else ""
        return f"died of {self.signal_name}{hint}{self._read_stack()}"

    @property
    def signal_name(self) -> str | None:
        code = self._reaper.returncode or 0
        if code >= 0:
            return None
        names = {known.value: known.name for known in signal.Signals}
        return names.get(-code, f"signal {-code}")

    def examine(self, call: int | None) -> tuple[str, bool]:
        """Where a call, or else the import, is stuck; and whether it takes the GIL or the main thread from others."""
        thread = None if call is None else self._thread_of.get(call)
        blocks = call is None or call == self._holder() or call in self._unstarted
        before = self._thread_seconds()
        if thread and sys.platform == "linux":
            with contextlib.suppress(ProcessLookupError):
                os.kill(thread, STACK_SIGNAL)  # Linux gives a signal that is sent to a thread's id to that thread.
        elif call is None or blocks:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, STACK_SIGNAL)
        else:
            self._unsent.append((call, SHOW_STACK))
            self.send()
        self._wait_for_stack()
        computes = thread is not None and self._thread_seconds().get(thread, 0) > before.get(thread, 0)
        return self._read_stack(), blocks or computes

    def _wait_for_stack(self) -> None:
        """A stack is written a piece at a time, so it is whole once the file has grown and then stopped growing."""
        deadline = time.monotonic() + STACK_WAIT_S
        earlier_size = self._stacks_read
        while time.monotonic() < deadline:
            time.sleep(0.03)
            size = os.fstat(self._stacks.fileno()).st_size
            if size > self._stacks_read and size == earlier_size:
                return
            earlier_size = size

    def _read_stack(self) -> str:
        """The newest stack's frames under the worker's own, innermost last as in a traceback."""
        written = os.pread(self._stacks.fileno(), 1 << 16, self._stacks_read)
        self._stacks_read += len(written)
        frames = []
        for line in written.decode(errors="replace").splitlines():
            if not line.startswith("  File"):
                continue
            if "verl_lite/supervisor/worker.py" in line:
                break
            if not line.removeprefix('  File "').startswith(OUR_FILES):
                frames.append(line)
        return "\n".join([", at:", *reversed(frames)]) if frames else ""

    def kill(self) -> None:
        """On Linux the reaper ends the children that have left the process group. Elsewhere they are looked up."""
        children: list[psutil.Process] = []
        if sys.platform != "linux" and self._reaper.poll() is None:
            with contextlib.suppress(psutil.Error):
                children = psutil.Process(self.pid).children(recursive=True)
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)
        for child in children:
            with contextlib.suppress(psutil.Error):
                child.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck in the kernel, as on a dead network disk.
            self._reaper.wait(2)
        for resource in (self.socket, self._lifeline, self._stacks):
            resource.close()
