"""The program of one supervised process. It starts each call on its main thread, and says which one is running.

It receives a `Program`, then lists of (call, order). An order is a pickled payload, `SHOW_STACK` or `CANCEL`. It sends
(event, call, detail): `started`, then `ready` or `unusable`, then `running`, `idle`, `thread`, `thread done`, `alive`,
`done` and `failed`.
"""

import asyncio
import faulthandler
import fcntl
import inspect
import os
import pickle
import select
import selectors
import signal
import sys
import threading
import traceback
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from verl_lite.supervisor.calls import Handler, Program, UnusableProgramError
from verl_lite.supervisor.imports import advice_on
from verl_lite.utils.open_files import allow_more_open_files
from verl_lite.utils.redaction import redact
from verl_lite.utils.streams import forgive_lost_output

HEADER_BYTES = 8
SHOW_STACK = "show stack"
CANCEL = "cancel"
STACK_SIGNAL = signal.SIGUSR2
DRIVER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
HEARTBEAT_S = 0.1
LONGEST_REPORT = 20_000
# Frames of these say nothing about the user's code.
OUR_FILES = (
    "<frozen importlib",
    *(str(Path(__file__).parents[1] / part) for part in ("supervisor", "tools", "data", "reward/function.py")),
)

current_call: ContextVar[int | None] = ContextVar("current_call", default=None)


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(HEADER_BYTES) + body


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._writer = os.fdopen(descriptor, "wb", closefd=False)
        self._running: int | None = None
        self._lock = threading.Lock()

    def send(self, event: str, call: int | None = None, detail: Any = None) -> None:
        message = frame((event, call, detail))
        try:
            with self._lock:
                self._writer.write(message)
                self._writer.flush()
        except OSError:
            _end_process_group()

    def announce(self, call: int | None) -> None:
        """Tell the driver whom to blame if this process now hangs or crashes."""
        if call != self._running:
            self._running = call
            self.send("idle" if call is None else "running", call)

    def receive(self) -> Any:
        size = int.from_bytes(self._read(HEADER_BYTES))
        return pickle.loads(self._read(size))

    def _read(self, size: int) -> bytearray:
        data = bytearray()
        while len(data) < size:
            try:
                part = os.read(self.descriptor, min(size - len(data), 1 << 20))
            except ConnectionError:  # A driver that ends before it has read our last message resets the socket.
                part = b""
            if not part:
                _end_process_group()
            data += part
        return data


class AnnouncingLoop(asyncio.SelectorEventLoop):
    """Async calls overlap, so every switch between them is announced, and so is waiting for all of them."""

    def __init__(self, channel: Channel) -> None:
        class Selector(selectors.DefaultSelector):
            def select(self, timeout: float | None = None) -> Any:
                if timeout != 0:
                    channel.announce(None)
                return super().select(timeout)

        self._channel = channel
        self._in_threads: dict[asyncio.Future[Any], int] = {}  # The call that each thread's result is for.
        self._beats = False
        super().__init__(Selector())
        self.set_default_executor(ThreadPoolExecutor(sys.maxsize))  # The supervisor limits the calls.

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        def announced() -> None:
            call = current_call.get()
            if call is not None:
                self._channel.announce(call)
            callback(*args)

        return super().call_soon(announced, context=context)

    def run_in_executor(self, executor: Any, function: Any, *args: Any) -> "asyncio.Future[Any]":  # type: ignore[override]
        """The driver learns which call a thread works for, also where the user's own code uses `asyncio.to_thread`."""
        call = current_call.get()
        if call is None or not isinstance(executor, ThreadPoolExecutor | None):
            return super().run_in_executor(executor, function, *args)

        def announced() -> Any:
            self._channel.send("thread", call, threading.get_native_id())
            try:
                return function(*args)
            except StopIteration as error:  # A future cannot hold it.
                raise RuntimeError("StopIteration") from error
            finally:
                self._channel.send("thread done", call)

        result = super().run_in_executor(executor, announced)
        self._in_threads[result] = call
        result.add_done_callback(self._in_threads.pop)
        if not self._beats:
            self._beats = True
            self.call_later(HEARTBEAT_S, self._beat)
        return result

    def has_a_thread_for(self, call: int) -> bool:
        return call in self._in_threads.values()

    def _beat(self) -> None:
        """Silence tells the driver that one thread keeps the GIL."""
        self._beats = bool(self._in_threads)
        if self._beats:
            self._channel.send("alive")
            self.call_later(HEARTBEAT_S, self._beat)


async def call_without_blocking(function: Callable[[], Any], thread: ThreadPoolExecutor | None = None) -> Any:
    """Await an `async def`, and run anything else in a thread."""
    if inspect.iscoroutinefunction(function):
        return await function()
    result = await asyncio.get_running_loop().run_in_executor(thread, function)
    return await result if inspect.isawaitable(result) else result


class Worker:
    def __init__(self, channel: Channel, handler: Handler, loop: AnnouncingLoop, stacks_fd: int) -> None:
        self._channel = channel
        self._handler = handler
        self._loop = loop
        self._stacks_fd = stacks_fd
        self._tasks: dict[int, asyncio.Task[None]] = {}  # The loop itself holds only weak references.

    def serve(self) -> None:
        # Calls start while the loop is stopped, so a plain function may use asyncio.run.
        self._loop.add_reader(self._channel.descriptor, self._loop.stop)
        asyncio.set_event_loop(self._loop)
        while True:
            self._loop.run_forever()
            for call, order in self._channel.receive():
                if order == SHOW_STACK:
                    self._write_stack(call)
                elif order == CANCEL:
                    self._loop.call_soon(self._cancel, call)  # A task must have begun, or it would never answer.
                else:
                    self._channel.announce(call)
                    self._start(call, pickle.loads(order))

    def _start(self, call: int, payload: Any) -> None:
        try:
            result = self._handler(payload)
            if not inspect.isawaitable(result):
                self._channel.send("done", call, result)
                return
        except BaseException as error:
            self._channel.send("failed", call, describe_error(error))
            return
        token = current_call.set(call)
        self._tasks[call] = self._loop.create_task(self._finish(call, result))
        current_call.reset(token)

    async def _finish(self, call: int, result: Awaitable[Any]) -> None:
        try:
            self._channel.send("done", call, await result)
        except BaseException as error:
            self._channel.send("failed", call, describe_error(error))
        del self._tasks[call]

    def _cancel(self, call: int) -> None:
        """A thread cannot be interrupted. Its call stays under way, so that the time limit still watches it."""
        if call in self._tasks and not self._loop.has_a_thread_for(call):
            self._tasks[call].cancel()

    def _write_stack(self, call: int) -> None:
        """What the call awaits, in faulthandler's form."""
        awaited: Any = self._tasks[call].get_coro() if call in self._tasks else None
        lines = []
        while frame := getattr(awaited, "cr_frame", None):
            if frame.f_code.co_filename != __file__:
                lines.append(f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}')
            awaited = awaited.cr_await
        os.write(self._stacks_fd, "\n".join(["Stack:", *reversed(lines), ""]).encode(errors="replace"))


def main() -> None:
    channel_fd, lifeline_fd, stacks_fd = map(int, sys.argv[1:4])
    del sys.argv[1:]
    for descriptor in (channel_fd, lifeline_fd, stacks_fd):
        os.set_inheritable(descriptor, False)
    os.setsid()  # One kill then reaches the children too, and spares the reaper.
    _live_as_long_as_driver(lifeline_fd)
    allow_more_open_files()
    forgive_lost_output()
    faulthandler.enable(stacks_fd, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stacks_fd, all_threads=False)
    channel = Channel(channel_fd)
    channel.send("started", detail=os.getpid())
    program: Program = channel.receive()
    loop = AnnouncingLoop(channel)
    asyncio.set_event_loop(loop)  # A tool may build a client for it while it is imported.
    try:
        handler, facts = program.load()
    except UnusableProgramError as error:
        channel.send("unusable", detail=str(error))
        return
    except BaseException as error:
        channel.send("unusable", detail=f"importing the file {describe_error(error)}")
        return
    channel.send("ready", detail=facts)
    Worker(channel, handler, loop, stacks_fd).serve()


def _live_as_long_as_driver(lifeline_fd: int) -> None:
    """Only the driver holds the lifeline's other end, so it closes however the driver ends."""
    # Slurm signals every process of a job, and the driver may still want this step's rewards. Unlike SIG_IGN,
    # a handler does not pass to programs that the function starts.
    for number in DRIVER_SIGNALS:
        signal.signal(number, lambda *_: None)
    os.register_at_fork(after_in_child=lambda: [signal.signal(number, signal.SIG_DFL) for number in DRIVER_SIGNALS])
    if sys.platform != "linux":
        threading.Thread(target=lambda: os.read(lifeline_fd, 1) or _end_process_group(), daemon=True).start()
        return
    # The kernel sends the SIGKILL, which works even while the function holds the GIL.
    fcntl.fcntl(lifeline_fd, fcntl.F_SETOWN, -os.getpgrp())
    fcntl.fcntl(lifeline_fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline_fd, fcntl.F_SETFL, os.O_ASYNC)
    already_closed = select.poll()
    already_closed.register(lifeline_fd)
    if already_closed.poll(0):
        _end_process_group()


def _end_process_group() -> Any:
    os.killpg(0, signal.SIGKILL)


def describe_error(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    theirs = [entry for entry in report.stack if not entry.filename.startswith(OUR_FILES)]
    report.stack[:] = [entry for entry in theirs if not entry.filename.endswith("concurrent/futures/thread.py")]
    text = redact("".join(report.format())).rstrip()[:LONGEST_REPORT]
    return f"raised {type(error).__name__}:\n{text}{advice_on(error)}"
