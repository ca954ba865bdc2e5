"""What a supervisor is given, and what it answers."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

Handler = Callable[[Any], Any]


class Program(Protocol):
    """The work of a supervisor. A program is pickled into each process."""

    def load(self) -> tuple[Handler, Any]:
        """Import the user's code. Returns what answers a call, at once or as an awaitable, and facts for the driver."""
        ...


@dataclass(frozen=True)
class Limits:
    """`timeout_key` is the config key that messages name.

    Where a process dies with several calls under way, `isolates_suspects` makes each of them again in a process that
    it has to itself. Otherwise the oldest is blamed.
    """

    processes: int
    calls_at_once: int
    calls_in_a_process: int
    timeout_s: float
    timeout_key: str
    isolates_suspects: bool = False


@dataclass(eq=False)
class Session:
    """Calls that share state, and so a process. One that runs `alone` shares that process with no other."""

    alone: bool = False
    is_lost: bool = False


@dataclass(eq=False)
class Call:
    """A call that `ends_session` waits for the session's other calls. `not_before` is a `time.monotonic()`.

    Any thread may set `has_progressed`, which starts the call's time limit again. One thread may add to
    `excused_s`, which is time that does not count against that limit.
    """

    payload: Any
    session: Session | None = None
    ends_session: bool = False
    alone: bool = False
    not_before: float = 0.0
    has_progressed: bool = False
    excused_s: float = 0.0
    pid: int | None = None
    future: Future[Any] = field(default_factory=Future)

    def resolve(self, result: Any) -> None:
        if not self.future.set_running_or_notify_cancel():
            return
        if isinstance(result, Exception):
            self.future.set_exception(result)
        else:
            self.future.set_result(result)


class CallFailedError(Exception):
    """The call raised, hung or crashed. The message continues a sentence whose subject is the user's code."""

    def __init__(self, reason: str, pid: int | None = None, signal: str | None = None) -> None:
        super().__init__(reason)
        self.pid = pid
        self.signal = signal
        self.host: str | None = None  # None is the driver's.

    @property
    def has_raised(self) -> bool:
        """Whether the code raised an exception, as against hanging or crashing."""
        return str(self).startswith("raised ")


class UnusableProgramError(CallFailedError):
    """The user's code could not be loaded. The message says all, and a traceback would add nothing."""


class SessionLostError(Exception):
    """The session's process is gone. A `suspect` may have caused that, and should run alone next time."""

    def __init__(self, suspect: bool = False) -> None:
        super().__init__()
        self.suspect = suspect


class ClosedError(Exception):
    """The supervisor was closed before the call was answered."""
