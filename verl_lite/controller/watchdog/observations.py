"""What the watchdog knows. The judge is a pure function of a `Snapshot`."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Group(NamedTuple):
    name: str
    ranks: tuple[int, ...]


class Collective(NamedTuple):
    """A rank's `number`th collective in a group. `digest` covers the signatures of all of them so far.

    `thread` is the name, without its digits, of the thread that issued it. It is empty for the main thread.
    """

    number: int
    signature: str
    site: str
    digest: int
    thread: str = ""


class CollectiveLog(NamedTuple):
    """A rank's latest collectives by group. `blocked_in` is set during one that needs every member to arrive.

    `unreached` counts those that its GPU has not yet come to, and `threads` names the threads that outlive a call.
    """

    recent: dict[Group, tuple[Collective, ...]]
    blocked_in: Group | None = None
    unreached: Mapping[Group, int] = {}
    threads: frozenset[str] = frozenset()

    def issued(self, group: Group) -> int:
        return self.recent[group][-1].number if group in self.recent else 0

    def reached(self, group: Group) -> int:
        return self.issued(group) - self.unreached.get(group, 0)


NO_COLLECTIVES = CollectiveLog({})


@dataclass(frozen=True)
class Raised:
    """`by_ray` marks Ray's own word that the actor is gone."""

    time: float
    summary: str
    traceback: str
    by_ray: bool = False

    @classmethod
    def now(cls, summary: str, traceback: str, by_ray: bool = False) -> "Raised":
        return cls(time.time(), summary, traceback, by_ray)


@dataclass(frozen=True)
class Reply:
    value: Any = None
    raised: Raised | None = None
    collectives: CollectiveLog = NO_COLLECTIVES
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Exit:
    """`status` is an exit code, or minus a signal. `orphaned` means that the node's Ray went first."""

    time: float
    status: int
    orphaned: bool = False
    stack: str = ""


@dataclass(frozen=True)
class Process:
    pid: int | None = None
    progress: int = 0
    collectives: CollectiveLog = NO_COLLECTIVES
    stopped: bool = False
    resident_bytes: int = 0
    exit: Exit | None = None


@dataclass(frozen=True)
class NodeMemory:
    """`oom_kills` counts the kernel's kills since the group started."""

    available: int = 0
    total: int = 0
    shm_free: int | None = None
    oom_kills: int = 0


@dataclass(frozen=True)
class RankView:
    """`running` means that the rank has not yet answered the current call."""

    rank: int
    host: str
    process: Process
    running: bool
    raised: Raised | None = None
    stopped_for_s: float = 0.0


@dataclass(frozen=True)
class NodeView:
    label: str
    ranks: range
    memory: NodeMemory = field(default_factory=NodeMemory)
    silent_for_s: float = 0.0
    gone: bool = False


@dataclass(frozen=True)
class Snapshot:
    """Durations count only the time for which the driver was awake. `method` is None between calls."""

    ranks: list[RankView]
    nodes: list[NodeView]
    method: str | None = None
    idle_for_s: float = 0.0
    failing_for_s: float = 0.0
    head_silent_for_s: float = 0.0
