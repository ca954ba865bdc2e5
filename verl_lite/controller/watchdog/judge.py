"""Decides from a snapshot whether the group has failed, and blames the first cause."""

import re
import signal

from verl_lite.controller.watchdog import deadlock
from verl_lite.controller.watchdog.observations import Exit, NodeMemory, RankView, Snapshot
from verl_lite.errors import Failure, FailureKind, name_ranks

STOPPED_LIMIT_S = 2.0
SILENT_NODE_LIMIT_S = 10.0
SILENT_HEAD_LIMIT_S = 6.0
# How long an error that only echoes another rank's fault waits for that fault to show.
ECHO_HOLD_S = 2.0
# A worker also exits by itself when its node's Ray ends, and that takes this long to show.
EXIT_HOLD_S = 0.5
ECHO = re.compile(r"gloo|nccl|Dist(Backend|Network|Store)Error|Connection closed by peer", re.IGNORECASE)
LOW_SHM_BYTES = 64 << 20
GIB = 1 << 30


def judge(snapshot: Snapshot, stall_timeout_s: float) -> Failure | None:
    ranks = snapshot.ranks
    failure = _lost_node(snapshot)
    if failure:
        return failure
    # A size mismatch can abort a rank or make it raise, so it comes before both.
    mismatch = deadlock.find_mismatch(ranks)
    if mismatch:
        return _blame("deadlock", snapshot, *mismatch)
    if any(view.raised or view.process.exit for view in ranks):
        return _first_cause(snapshot) or _unexplained_echo(snapshot)
    disagreement = deadlock.find_early_return(ranks) or deadlock.find_cycle(ranks)
    if disagreement:
        return _blame("deadlock", snapshot, *disagreement)
    stopped = [view.rank for view in ranks if view.stopped_for_s >= STOPPED_LIMIT_S]
    if stopped:
        message = f"The process of {name_ranks(stopped)} is stopped, by SIGSTOP or a terminal."
        return _blame("stalled", snapshot, stopped[0], message)
    if snapshot.idle_for_s >= stall_timeout_s:
        return describe_stall(snapshot)
    return None


def describe_stall(snapshot: Snapshot) -> Failure:
    """Name the ranks that are at work, as against those that wait for them."""
    ranks = snapshot.ranks
    running = [view.rank for view in ranks if view.running]
    waiting = {view.rank for view in ranks if view.process.collectives.blocked_in}
    for group in deadlock.groups_in_use(ranks):
        # A host may be far ahead of its GPU, so what counts is how far each device has come.
        reached = {rank: ranks[rank].process.collectives.reached(group) for rank in group.ranks}
        fewest = min(reached.values())
        waiting |= {rank for rank, count in reached.items() if count > fewest}
    suspects = [rank for rank in running if rank not in waiting]
    message = f"No rank has made progress for {snapshot.idle_for_s:.0f} s."
    if suspects and len(suspects) < len(ranks):
        return _blame("stalled", snapshot, suspects[0], f"{message} The others wait for {name_ranks(suspects)}.")
    return _blame("stalled", snapshot, 0 if len(ranks) == 1 else None, message)


def _lost_node(snapshot: Snapshot) -> Failure | None:
    for node in snapshot.nodes:
        exits = [snapshot.ranks[rank].process.exit for rank in node.ranks]
        if node.gone or any(ending and ending.orphaned for ending in exits):
            evidence = "Ray's processes there have ended"
        elif node.silent_for_s >= SILENT_NODE_LIMIT_S:
            evidence = f"it has not answered for {node.silent_for_s:.0f} s"
        else:
            continue
        message = f"Node {node.label} is lost, with {name_ranks(list(node.ranks))}: {evidence}."
        return _blame("node_lost", snapshot, node.ranks[0], message)
    if snapshot.head_silent_for_s >= SILENT_HEAD_LIMIT_S:
        message = f"Ray's head is lost: its GCS has not answered for {snapshot.head_silent_for_s:.0f} s."
        return _blame("node_lost", snapshot, None, message)
    return None


def _first_cause(snapshot: Snapshot) -> Failure | None:
    causes: list[tuple[float, Failure]] = []
    for view in snapshot.ranks:
        if view.raised and not view.raised.by_ray and not ECHO.search(view.raised.summary):
            causes.append((view.raised.time, _raised(snapshot, view)))
        ending = view.process.exit
        if ending and (ending.status < 0 or snapshot.failing_for_s >= EXIT_HOLD_S):
            causes.append((ending.time, _died(snapshot, view, ending)))
    if not causes:
        return None
    _, earliest = min(causes, key=lambda cause: cause[0])
    return earliest


def _unexplained_echo(snapshot: Snapshot) -> Failure | None:
    """No cause has shown, so the echo is all there is. A silent node may yet turn out to be the cause."""
    if snapshot.failing_for_s < ECHO_HOLD_S or any(node.silent_for_s >= ECHO_HOLD_S / 2 for node in snapshot.nodes):
        return None
    errors = [(not view.raised.by_ray, view.raised.time, view.rank) for view in snapshot.ranks if view.raised]
    _, _, rank = min(errors)  # Ray's word that a worker is gone comes first, and then the earliest error.
    return _raised(snapshot, snapshot.ranks[rank])


def _raised(snapshot: Snapshot, view: RankView) -> Failure:
    assert view.raised is not None
    failure = _blame("died" if view.raised.by_ray else "raised", snapshot, view.rank, view.raised.summary)
    if view.raised.traceback:
        failure.stacks = {view.rank: view.raised.traceback}
    return failure


def _died(snapshot: Snapshot, view: RankView, ending: Exit) -> Failure:
    memory = next(node.memory for node in snapshot.nodes if view.rank in node.ranks)
    if ending.status < 0:
        signal_names = {int(known): known.name for known in signal.Signals}
        signal_name = signal_names.get(-ending.status, f"signal {-ending.status}")
        headline = f"Rank {view.rank} was killed by {signal_name}."
    else:
        signal_name = None
        headline = f"Rank {view.rank} exited with code {ending.status}."
    lines = [
        headline,
        f"It last held {view.process.resident_bytes / GIB:.1f} GiB. After its end, "
        f"{memory.available / GIB:.1f} of the node's {memory.total / GIB:.1f} GiB are available.",
        _likely_reason(-ending.status, memory, view.raised.summary if view.raised else ""),
    ]
    failure = _blame("died", snapshot, view.rank, "\n".join(filter(None, lines)))
    failure.signal = signal_name
    failure.stacks = {view.rank: ending.stack} if ending.stack else {}
    return failure


def _likely_reason(signal_number: int, memory: NodeMemory, rays_word: str) -> str:
    if signal_number == signal.SIGKILL and memory.oom_kills:
        return "The kernel's OOM killer has struck on this node: it ran out of memory."
    if signal_number == signal.SIGKILL and "low on memory" in rays_word:
        return "Ray's memory monitor killed it: the node ran out of memory."
    if signal_number == signal.SIGKILL:
        return "The kernel counts no OOM kill, so the signal came from a person, a scheduler or Ray's memory monitor."
    if signal_number == signal.SIGBUS and memory.shm_free is not None and memory.shm_free < LOW_SHM_BYTES:
        return f"/dev/shm has only {memory.shm_free >> 20} MiB free. In Docker, raise it with --shm-size."
    return ""


def _blame(kind: FailureKind, snapshot: Snapshot, rank: int | None, message: str) -> Failure:
    if rank is None:
        return Failure(kind, message, method=snapshot.method)
    view = snapshot.ranks[rank]
    return Failure(kind, message, rank, view.host, view.process.pid, snapshot.method)
