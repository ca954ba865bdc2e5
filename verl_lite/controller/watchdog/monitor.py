"""The driver's thread that gathers observations, has them judged, and ends the group on a failure."""

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

from verl_lite.config.schema import WatchdogConfig
from verl_lite.controller.watchdog.judge import describe_stall, judge
from verl_lite.controller.watchdog.observations import (
    NO_COLLECTIVES,
    NodeMemory,
    NodeView,
    Process,
    RankView,
    Reply,
    Snapshot,
)
from verl_lite.controller.watchdog.probe import NodeProbe, ProbeHandle
from verl_lite.errors import Failure, RunFailedError, WorkerError, format_stacks

log = logging.getLogger("verl_lite")
POLL_S = 0.25
URGENT_POLL_S = 0.02
PING_EVERY_S = 1.0
# A longer gap between two looks means that the driver itself was suspended, which is no worker's fault.
LONGEST_TICK_S = 1.0
# Raises the failure in a main thread that is busy elsewhere. By default this signal is ignored.
INTERRUPT = signal.SIGURG


def warn_without_waiting(message: str) -> None:
    """The log may be the very thing that is blocked, and the watchdog must go on."""
    writer = threading.Thread(target=log.warning, args=(message,), name="watchdog-warning", daemon=True)
    writer.start()
    writer.join(POLL_S)


@dataclass
class Call:
    method: str
    ranks: range
    slow: bool
    replies: dict[int, Reply] = field(default_factory=dict)
    warned: bool = False


@dataclass
class _NodeState:
    probe: ProbeHandle
    request: "futures.Future[Any] | None" = None
    memory: NodeMemory = field(default_factory=NodeMemory)
    heard_at: float = 0.0
    gone: bool = False


class Monitor:
    """A failure interrupts the main thread, unless it was created with `interrupts` off.

    `describe` adds what only the group knows to a failure, and `on_failure` hears of it before anyone else does.
    """

    def __init__(
        self,
        probes: list[ProbeHandle],
        config: WatchdogConfig,
        describe: Callable[[Failure], None],
        kill_workers: Callable[[], None],
        head_answers: Callable[[], bool],
        interrupts: bool = True,
    ) -> None:
        self._config = config
        self._describe = describe
        self._kill_workers = kill_workers
        self.on_failure: Callable[[RunFailedError], None] = lambda _: None
        self._nodes = [_NodeState(probe) for probe in probes]
        self._hosts = {rank: probe.host for probe in probes for rank in probe.ranks}
        self._processes = dict.fromkeys(self._hosts, Process())
        self._settled_logs = dict.fromkeys(self._hosts, NO_COLLECTIVES)
        self._call: Call | None = None
        self._error: RunFailedError | None = None
        self._reported = False
        self._closed = False
        self._now = 0.0  # This clock counts only the time for which the driver was awake.
        self._progress_at = 0.0
        self._head_heard_at = 0.0
        self._failing_since: float | None = None
        self._stopped_since: dict[int, float] = {}
        self._lock = threading.RLock()
        self._wake = threading.Event()
        self._failed = threading.Event()
        self._interrupts = interrupts and threading.current_thread() is threading.main_thread()
        self._outer_handler = signal.signal(INTERRUPT, self._on_interrupt) if self._interrupts else None
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()
        threading.Thread(target=self._ping, args=(head_answers,), name="watchdog-ping", daemon=True).start()

    @property
    def ended(self) -> bool:
        return self._closed or self._error is not None

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join()
        self._kill_workers()
        if self._interrupts and signal.getsignal(INTERRUPT) == self._on_interrupt:
            signal.signal(INTERRUPT, self._outer_handler)

    @contextmanager
    def watching(self, method: str, ranks: range, slow: bool) -> Iterator[Call]:
        self.raise_if_ended()
        with self._lock:
            self._call = Call(method, ranks, slow)
            self._progress_at = self._now
        try:
            yield self._call
        except BaseException:
            self.close()  # An abandoned call leaves the ranks out of step.
            raise
        self._call = None
        self.raise_if_failed()

    def called_again(self, call: Call, ranks: range) -> None:
        with self._lock:
            for rank in ranks:
                call.replies.pop(rank, None)

    def received(self, call: Call, rank: int, reply: Reply) -> None:
        with self._lock:
            call.replies[rank] = reply
            self._progress_at = self._now
            if not reply.raised:
                self._settled_logs[rank] = reply.collectives
        if reply.raised:
            self._wake.set()

    def confirms(self, call: Call) -> bool:
        """Whether a call that every rank has answered is sound: mispaired collectives can return without a hang."""
        has_raised = any(reply.raised for reply in call.replies.values())
        if has_raised or judge(self._snapshot(), stall_timeout_s=float("inf")):
            self._wake.set()
            self._failed.wait(URGENT_POLL_S)
            return False
        return True

    def raise_if_failed(self) -> None:
        if self._error:
            self._reported = True
            raise self._error

    def raise_if_ended(self) -> None:
        self.raise_if_failed()
        if self._closed:
            raise RuntimeError("This worker group is closed")

    def fail(self, error: RunFailedError) -> None:
        with self._lock:
            if self.ended:
                return
            self._describe(error.failure)
            self.on_failure(error)
            self._error = error
        self._failed.set()
        self._kill_workers()
        if self._interrupts:
            signal.pthread_kill(threading.main_thread().ident or 0, INTERRUPT)

    def _on_interrupt(self, number: int, frame: FrameType | None) -> None:
        if not (self._call or self._reported or self._closed):
            self.raise_if_failed()
        if callable(self._outer_handler):
            self._outer_handler(number, frame)

    def _watch(self) -> None:
        looked_at = time.monotonic()
        while not self.ended:
            self._wake.wait(POLL_S if self._failing_since is None else URGENT_POLL_S)
            self._wake.clear()
            before = looked_at
            looked_at = time.monotonic()
            self._now += min(looked_at - before, LONGEST_TICK_S)
            try:
                self._observe()
                self._decide()
            except Exception as error:  # A watchdog that ended silently would let the run hang.
                stall = describe_stall(self._snapshot())
                self.fail(WorkerError(replace(stall, message=f"Watchdog error: {error!r}")))

    def _ping(self, head_answers: Callable[[], bool]) -> None:
        """The pings have a thread of their own, because a head that is cut off takes a while not to answer."""
        while not self.ended:
            if head_answers():
                self._head_heard_at = self._now
            time.sleep(PING_EVERY_S)

    def _observe(self) -> None:
        for node in self._nodes:
            node.request = node.request or node.probe.tell(NodeProbe.observe)
        futures.wait([node.request for node in self._nodes if node.request], timeout=POLL_S / 5)
        for node in self._nodes:
            if node.request and node.request.done():
                answer = node.request
                node.request = None
                node.gone = answer.exception() is not None
                if not node.gone:
                    processes, node.memory = answer.result()
                    node.heard_at = self._now
                    self._note(processes)

    def _note(self, processes: dict[int, Process]) -> None:
        for rank, process in processes.items():
            if process.progress != self._processes[rank].progress:
                self._progress_at = self._now
            if process.stopped:
                self._stopped_since.setdefault(rank, self._now)
            else:
                self._stopped_since.pop(rank, None)
            self._processes[rank] = process

    def _decide(self) -> None:
        call = self._call
        snapshot = self._snapshot()
        if self._failing_since is None and any(view.raised or view.process.exit for view in snapshot.ranks):
            self._failing_since = self._now
        key = "startup_timeout_s" if call and call.slow else "stall_timeout_s"
        limit = getattr(self._config, key)
        failure = judge(snapshot, limit)
        if failure:
            if failure.kind in ("stalled", "deadlock"):
                failure.stacks = self._stacks()
            if failure.kind == "stalled" and snapshot.idle_for_s >= limit:
                failure.message += f"\nIf this work is slow but healthy, raise watchdog.{key}."
            self.fail(WorkerError(failure))
        elif call and not call.warned and snapshot.idle_for_s >= self._config.warning_time(limit):
            call.warned = True
            stall = describe_stall(snapshot).message
            stacks = format_stacks(self._stacks())
            warn_without_waiting(f"{call.method}: {stall} The run fails at {limit:g} s (watchdog.{key}).\n{stacks}")

    def _stacks(self) -> dict[int, str]:
        requests = [node.probe.tell(NodeProbe.stacks) for node in self._nodes]
        stacks: dict[int, str] = {}
        for answer in futures.wait(requests, timeout=1).done:
            if not answer.exception():
                stacks.update(answer.result())
        return dict(sorted(stacks.items()))

    def _snapshot(self) -> Snapshot:
        with self._lock:
            call = self._call
            now = self._now
            ranks = [self._view(rank, call) for rank in self._hosts]
            idle_for_s = now - self._progress_at if call else 0.0
        nodes = [
            NodeView(node.probe.label, node.probe.ranks, node.memory, now - node.heard_at, node.gone)
            for node in self._nodes
        ]
        failing_for_s = 0.0 if self._failing_since is None else now - self._failing_since
        return Snapshot(
            ranks=ranks,
            nodes=nodes,
            method=call.method if call else None,
            idle_for_s=idle_for_s,
            failing_for_s=failing_for_s,
            head_silent_for_s=now - self._head_heard_at,
        )

    def _view(self, rank: int, call: Call | None) -> RankView:
        process = self._processes[rank]
        reply = call.replies.get(rank) if call else None
        running = call is not None and rank in call.ranks and reply is None
        raised = reply.raised if reply else None
        if not running and not raised:  # The probe's copy may be older than the rank's last reply.
            process = replace(process, collectives=self._settled_logs[rank])
        stopped_for_s = self._now - self._stopped_since.get(rank, self._now)
        return RankView(rank, self._hosts[rank], process, running, raised, stopped_for_s)
