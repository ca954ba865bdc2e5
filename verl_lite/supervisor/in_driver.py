"""Answers calls as a `Supervisor` does, but on the driver's main thread, where a debugger can stop in them."""

import asyncio
import inspect
import pickle
import time
from collections import deque
from collections.abc import Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from verl_lite.errors import VerlLiteError
from verl_lite.supervisor.calls import Call, CallFailedError, ClosedError, Handler, Program, UnusableProgramError
from verl_lite.supervisor.worker import describe_error
from verl_lite.utils.environ import environment
from verl_lite.utils.progress import report_progress


class InDriver:
    """Nothing runs until `work` is called. Calls run one at a time, and only the driver's watchdog limits them."""

    def __init__(self, program: Program, env: Mapping[str, str] | None) -> None:
        self._env = dict(env or {})
        self._program = program
        self._calls: deque[Call] = deque()
        self._loaded: tuple[Handler, Any] | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def facts(self) -> Future[Any]:
        call = Call(None)
        self.submit([call])
        return call.future

    def submit(self, calls: Iterable[Call]) -> None:
        self._calls.extend(calls)

    def work(self) -> None:
        while self._calls:
            call = self._calls.popleft()
            while time.monotonic() < call.not_before:
                time.sleep(0.05)
                report_progress()
            with environment(self._env):
                call.resolve(self._answer(call))
            report_progress()

    def abort(self, error: Exception) -> Future[Any]:
        while self._calls:
            self._calls.popleft().resolve(error)
        done: Future[Any] = Future()
        done.set_exception(error)
        return done

    def close(self) -> None:
        self.abort(ClosedError())
        if self._loop:
            self._loop.close()
            self._loop = None

    def _answer(self, call: Call) -> Any:
        try:
            self._loaded = self._loaded or self._program.load()
            handler, facts = self._loaded
            # A copy, so that a function that edits its arguments does not edit another call's.
            result = facts if call.payload is None else handler(pickle.loads(pickle.dumps(call.payload)))
            return self._await(result) if inspect.isawaitable(result) else result
        except UnusableProgramError as error:
            return error
        except VerlLiteError:
            raise
        except (Exception, SystemExit) as error:
            if self._loaded:
                return CallFailedError(describe_error(error))
            return UnusableProgramError(f"importing the file {describe_error(error)}")

    def _await(self, result: Any) -> Any:
        """A notebook's main thread already runs an event loop, so there ours needs another thread."""
        if self._loop is None:
            self._loop = asyncio.new_event_loop()
        loop = self._loop
        try:
            asyncio.get_running_loop()
        except RuntimeError:
            return loop.run_until_complete(result)
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(loop.run_until_complete, result).result()
