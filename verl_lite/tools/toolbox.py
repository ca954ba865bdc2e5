"""The driver's way to the processes that run tools and environments."""

import asyncio
import concurrent.futures
import itertools
from concurrent.futures import Future
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.supervisor.calls import Call, CallFailedError, Session, SessionLostError
from verl_lite.tools.setup import start_supervisor

CLOSING_S = 5.0


class EpisodeError(Exception):
    """The user's code failed in one episode. The message names it."""

    def __init__(self, message: str, cause: CallFailedError | None = None) -> None:
        super().__init__(message)
        self.cause = cause


class Toolbox:
    def __init__(self, config: Config) -> None:
        self.supervisor, self._numbers = start_supervisor(config), itertools.count()
        self.closing: set[Future[Any]] = set()

    def connect(self, alone: bool) -> "Connection":
        return Connection(self, next(self._numbers), Session(alone))

    def close(self) -> None:
        """Environments get a moment to close before their processes are killed."""
        concurrent.futures.wait(self.closing.copy(), CLOSING_S)
        self.supervisor.close()


class Connection:
    """One episode's calls to `Host`. `subject` says whose code a call runs, for the report of its failure."""

    def __init__(self, toolbox: Toolbox, number: int, session: Session) -> None:
        self._toolbox, self.number, self._session = toolbox, number, session
        self._has_state = False

    async def call(self, subject: str, *payload: Any, keeps_state: bool = False) -> Any:
        self._has_state |= keeps_state
        self._toolbox.supervisor.submit([call := Call(payload, self._session if keeps_state else None)])
        return await _answer(subject, asyncio.wrap_future(call.future))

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
        self._has_state, call = False, Call(("close", self.number), self._session, ends_session=True)
        self._toolbox.closing.add(call.future)
        call.future.add_done_callback(self._toolbox.closing.discard)
        self._toolbox.supervisor.submit([call])
        return call.future


async def _answer(subject: str, answer: "asyncio.Future[Any]") -> Any:
    try:
        return await answer
    except CallFailedError as error:
        raise EpisodeError(f"{subject} {error}", error) from None
