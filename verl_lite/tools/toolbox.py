"""The driver's way to the processes that run tools, environments and agents."""

import asyncio
import concurrent.futures
import itertools
import logging
import time
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Protocol

from verl_lite.config.multi_turn import MultiTurnConfig
from verl_lite.supervisor.calls import Call, CallFailedError, Session, SessionLostError
from verl_lite.tools.calls import Discarded
from verl_lite.utils.progress import report_progress

log = logging.getLogger("verl_lite")
CLOSING_S = 5.0  # At the end of a run, the wait for environments ends when none has closed for this long.


class EpisodeError(Exception):
    """The user's code failed in one episode. The message names it."""

    def __init__(self, message: str, cause: CallFailedError | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class EpisodeDiscardedError(EpisodeError):
    """The user's code asked that its episode be left out."""


class Runner(Protocol):
    """A `Supervisor`, or what stands for the one on another node."""

    @property
    def is_lost(self) -> bool: ...

    def submit(self, calls: Iterable[Call]) -> None: ...

    def close(self) -> None: ...


class Toolbox:
    """There is a runner for each node, and the driver's own comes first."""

    def __init__(self, settings: MultiTurnConfig, runners: list[Runner]) -> None:
        self._settings = settings
        self._numbers = itertools.count()
        self._runners = runners
        self.environment_slots = asyncio.Semaphore(self._settings.max_open_environments)
        self.closing: set[Future[Any]] = set()
        self.free_at: dict[str, float] = {}  # When each tool with a rate limit may be called next.
        self.unclosed: set[int] = set()  # The episodes whose environment has been asked for, and has not closed.

    def connect(self, alone: bool) -> "Connection":
        """The nodes take turns."""
        number = next(self._numbers)
        usable = [runner for runner in self._runners if not runner.is_lost]
        return Connection(self, usable[number % len(usable)], number, Session(alone))

    def close(self) -> None:
        """Environments get their time to close before their processes are killed."""
        if not self._settings.agent.is_on:
            self._wait_for_closing()
        for runner in self._runners:
            runner.close()
        if self.unclosed:
            log.warning(
                f"{len(self.unclosed):,} of the run's environments were not closed: their close raised, their process "
                "was lost, or they were still busy when the run ended. Check for what they hold, such as containers."
            )
            self.unclosed.clear()

    def _wait_for_closing(self) -> None:
        deadline = time.monotonic() + max(CLOSING_S, self._settings.timeout_s)
        pending = self.closing.copy()
        while pending and time.monotonic() < deadline:
            closed, pending = concurrent.futures.wait(pending, CLOSING_S, concurrent.futures.FIRST_COMPLETED)
            report_progress()
            if not closed:
                return


class Connection:
    """One episode's calls to `Host`. `subject` says whose code a call runs, for the report of its failure."""

    def __init__(self, toolbox: Toolbox, runner: Runner, number: int, session: Session) -> None:
        self.number = number
        self._toolbox = toolbox
        self._runner = runner
        self._session = session
        self._in_session: Call | None = None
        self._has_state = False
        self._slot_loop: asyncio.AbstractEventLoop | None = None

    async def wait_for_a_slot(self) -> None:
        """Call this before an environment is built. The slot is free again when that environment has closed."""
        await self._toolbox.environment_slots.acquire()
        self._slot_loop = asyncio.get_running_loop()
        self._has_state = True
        self._toolbox.unclosed.add(self.number)

    async def keep_the_rate(self, tool: str, calls_per_second: float) -> None:
        """On the driver, the wait counts against no time limit, and the rate holds over all processes."""
        start = max(time.monotonic(), self._toolbox.free_at.get(tool, 0.0))
        self._toolbox.free_at[tool] = start + 1 / calls_per_second
        await asyncio.sleep(start - time.monotonic())

    async def call(self, subject: str, *payload: Any, keeps_state: bool = False) -> Any:
        # An episode that runs alone may hold the only process, so all its calls go there.
        in_session = keeps_state or self._session.alone
        self._has_state |= in_session
        call = Call(payload, self._session if in_session else None)
        if keeps_state:
            self._in_session = call
        self._runner.submit([call])
        return await _answer(subject, asyncio.wrap_future(call.future))

    def note_progress(self) -> None:
        """The last call that keeps state gets its whole time limit again."""
        if self._in_session:
            self._in_session.has_progressed = True

    async def close(self, subject: str) -> None:
        if closed := self.close_soon():
            try:
                await _answer(subject, asyncio.shield(asyncio.wrap_future(closed)))
            except SessionLostError as lost:
                if lost.suspect:  # Otherwise the episode is whole, and nothing is left to close.
                    raise

    def close_soon(self) -> Future[Any] | None:
        """For an episode that cannot wait, because it has failed or been cancelled."""
        if not self._has_state:
            return None
        self._has_state = False
        call = Call(("close", self.number), self._session, ends_session=True)
        self._toolbox.closing.add(call.future)
        call.future.add_done_callback(self._note_closed)
        self._runner.submit([call])
        return call.future

    def _note_closed(self, closed: Future[Any]) -> None:
        """This runs on the supervisor's thread."""
        self._toolbox.closing.discard(closed)
        if not closed.exception() and not self._session.is_lost:
            self._toolbox.unclosed.discard(self.number)
        if self._slot_loop:
            with suppress(RuntimeError):  # The loop has ended with the run.
                self._slot_loop.call_soon_threadsafe(self._toolbox.environment_slots.release)


async def _answer(subject: str, pending: "asyncio.Future[Any]") -> Any:
    try:
        answer = await pending
    except CallFailedError as error:
        raise EpisodeError(f"{subject} {error}", error) from None
    if isinstance(answer, Discarded):
        raise EpisodeDiscardedError(f"{subject} discarded its episode: {answer.reason}")
    return answer
