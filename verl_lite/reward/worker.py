"""The program of one reward process. It calls the function on its main thread and says which call is running.

It receives a `FunctionSpec`, then lists of (call id, pickled arguments). It sends (event, call id, detail):
`ready` or `unusable` once, then `running`, `done` and `idle`.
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
from contextvars import ContextVar
from typing import Any

from verl_lite.reward.aliases import advice_on
from verl_lite.reward.function import FunctionSpec, UnusableFunctionError, load_function
from verl_lite.reward.results import read_batch_result, read_result
from verl_lite.streams import forgive_lost_output

HEADER_BYTES = 8
STACK_SIGNAL = signal.SIGUSR2
DRIVER_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)

current_call: ContextVar[int | None] = ContextVar("current_call", default=None)


def frame(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(HEADER_BYTES) + body


class Channel:
    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        self._writer = os.fdopen(descriptor, "wb", closefd=False)
        self._running: int | None = None

    def send(self, event: str, call: int | None = None, detail: Any = None) -> None:
        try:
            self._writer.write(frame((event, call, detail)))
            self._writer.flush()
        except OSError:
            _end_process_group()

    def announce(self, call: int | None) -> None:
        """Tell the driver whom to blame if this process now hangs or crashes."""
        if call != self._running:
            self._running = call
            self.send("idle" if call is None else "running", call)

    def receive(self) -> Any:
        return pickle.loads(self._read(int.from_bytes(self._read(HEADER_BYTES))))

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
        super().__init__(Selector())

    def call_soon(self, callback: Any, *args: Any, context: Any = None) -> asyncio.Handle:  # type: ignore[override]
        def announced() -> None:
            if (call := current_call.get()) is not None:
                self._channel.announce(call)
            callback(*args)

        return super().call_soon(announced, context=context)


class Worker:
    def __init__(self, channel: Channel, function: Callable[[tuple[Any, ...]], Any], batched: bool) -> None:
        self._channel, self._function, self._batched = channel, function, batched
        self._loop = AnnouncingLoop(channel)
        self._tasks: set[asyncio.Task[None]] = set()  # The loop itself holds only weak references.

    def serve(self) -> None:
        # Calls start while the loop is stopped, so a plain function may use asyncio.run.
        self._loop.add_reader(self._channel.descriptor, self._loop.stop)
        asyncio.set_event_loop(self._loop)
        while True:
            self._loop.run_forever()
            for call, arguments in self._channel.receive():
                self._channel.announce(call)
                self._start(call, pickle.loads(arguments))

    def _start(self, call: int, arguments: tuple[Any, ...]) -> None:
        count = len(arguments[0]) if self._batched else 1
        try:
            result = self._function(arguments)
            if not inspect.isawaitable(result):
                return self._answer(call, count, result)
        except BaseException as error:
            return self._answer_error(call, count, error)
        token = current_call.set(call)
        task = self._loop.create_task(self._finish(call, count, result))
        current_call.reset(token)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _finish(self, call: int, count: int, result: Awaitable[Any]) -> None:
        try:
            self._answer(call, count, await result)
        except BaseException as error:
            self._answer_error(call, count, error)

    def _answer(self, call: int, count: int, result: Any) -> None:
        self._channel.send("done", call, read_batch_result(result, count) if self._batched else [read_result(result)])

    def _answer_error(self, call: int, count: int, error: BaseException) -> None:
        self._channel.send("done", call, [_describe(error)] * count)


def main() -> None:
    channel_fd, lifeline_fd, stacks_fd = map(int, sys.argv[1:4])
    del sys.argv[1:]
    for descriptor in (channel_fd, lifeline_fd, stacks_fd):
        os.set_inheritable(descriptor, False)
    _live_as_long_as_driver(lifeline_fd)
    forgive_lost_output()
    faulthandler.enable(stacks_fd, all_threads=False)
    faulthandler.register(STACK_SIGNAL, stacks_fd, all_threads=False)
    channel = Channel(channel_fd)
    spec: FunctionSpec = channel.receive()
    try:
        function, takes_ground_truth = load_function(spec)
    except BaseException as error:
        detail = str(error) if isinstance(error, UnusableFunctionError) else f"importing the file {_describe(error)}"
        return channel.send("unusable", detail=detail)
    channel.send("ready", detail=takes_ground_truth)
    Worker(channel, function, spec.batched).serve()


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


def _describe(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, inspect.getfile(load_function), "<frozen importlib")
    report.stack[:] = [entry for entry in report.stack if not entry.filename.startswith(ours)]
    return f"raised {type(error).__name__}:\n{''.join(report.format()).rstrip()}{advice_on(error)}"
