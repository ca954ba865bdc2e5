"""Scores responses in a pool of processes, so that a function that hangs or crashes is killed and named."""

import itertools
import logging
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from verl_lite.config.schema import RewardConfig
from verl_lite.errors import ConfigError, Failure, RewardError
from verl_lite.reward import scorers
from verl_lite.reward.function import ARGUMENTS, MODULE_PREFIX, FunctionSpec
from verl_lite.reward.process import RewardProcess
from verl_lite.reward.results import Outcome

IMPORT_TIMEOUT_S = 120.0
TICK_S = 0.05
LONGEST_TICK_S = 0.5  # A longer one means that the driver was suspended, which is not the function's fault.
LOGGED_SKIPS = 5
QUOTED_CHARACTERS = 600

logger = logging.getLogger("verl_lite")


@dataclass(frozen=True)
class RewardRequest:
    data_source: str
    solution_str: str
    ground_truth: Any
    extra_info: Any
    origin: str  # Such as "train.parquet, row 17".


@dataclass(frozen=True)
class RewardResult:
    score: float | None  # None only under `on_error=skip`.
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class _Job:
    """One submit. A call covers one request, or all of them for a batch function."""

    calls: dict[int, list[RewardRequest]]
    future: Future[list[RewardResult]] = field(default_factory=Future)
    results: dict[int, list[RewardResult]] = field(default_factory=dict)


def has_scorer(config: RewardConfig, data_sources: Iterable[str]) -> bool:
    return bool(config.custom_reward_function.path) or all(map(scorers.find_scorer, data_sources))


class RewardPool:
    """Processes start when they are first needed and stay until `close`. Submits share them, the oldest first."""

    def __init__(self, config: RewardConfig, env: Mapping[str, str] | None = None) -> None:
        self._config, self._env = config, {**os.environ, **env} if env else None
        self._spec = _function_spec(config)
        # Whether the function names a ground-truth parameter. For the user's own, `check` finds out.
        self.takes_ground_truth = self._spec.path is None
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._size = min(config.num_workers, cores)
        self._processes: list[RewardProcess] = []
        self._call_ids = itertools.count()
        self._skips = 0
        self._jobs: list[_Job] = []
        self._job_of: dict[int, _Job] = {}  # It holds each call that is not yet answered.
        self._queue: deque[int] = deque()
        # While there are jobs, one thread serves them, and it alone touches the processes and the three above.
        self._server: threading.Thread | None = None
        self._lock, self._closing = threading.Lock(), False
        self._submitted: list[_Job] = []

    def check(self, data_sources: set[str]) -> str:
        """Refuse a function or data source that cannot be scored. Returns a description of the scorer in use."""
        if self._spec.path is None:
            return _check_built_in(data_sources)
        try:
            self._start(_Job({})).result()
        except RewardError as error:
            raise ConfigError(error.failure.message) from None
        self.takes_ground_truth = any(process.takes_ground_truth for process in self._processes)
        return f"{self._spec}{', called once for each batch' if self._spec.batched else ''}"

    def submit(self, requests: Sequence[RewardRequest]) -> Future[list[RewardResult]]:
        """Start scoring. The future holds a result for each request in order, or a `RewardError`."""
        if not requests:
            (future := Future[list[RewardResult]]()).set_result([])
            return future
        groups = [list(requests)] if self._spec.batched else [[request] for request in requests]
        return self._start(_Job({next(self._call_ids): group for group in groups}))

    def close(self) -> None:
        """Kill the processes and fail every submit in flight. A later submit starts new processes."""
        self._closing = True
        if server := self._server:
            server.join()
        self._retire(self._processes)
        self._closing = False

    def _start(self, job: _Job) -> Future[list[RewardResult]]:
        with self._lock:
            self._submitted.append(job)
            if self._server is None:
                self._server = threading.Thread(target=self._serve, name="reward-pool", daemon=True)
                self._server.start()
        return job.future

    def _serve(self) -> None:
        self._retire(process for process in self._processes if process.has_ended or process.abandoned)
        while self._accept_jobs():
            try:
                if self._closing:
                    raise RewardError(Failure("reward", "The reward pool was closed while it was scoring."))
                self._hand_out()
                self._wait()
                for process in list(self._processes):
                    self._attend(process)
                self._finish_jobs()
            except Exception as error:
                self._fail_jobs(error)

    def _accept_jobs(self) -> bool:
        """Returns whether there is any. If not, the next submit starts another thread."""
        with self._lock:
            for job in self._submitted:
                self._jobs.append(job)
                self._job_of |= dict.fromkeys(job.calls, job)
                self._queue += job.calls
            self._submitted.clear()
            if not self._jobs:
                self._server = None
            return bool(self._jobs)

    def _finish_jobs(self) -> None:
        for job in [job for job in self._jobs if len(job.results) == len(job.calls)]:
            if job.calls or self._any_ready():
                self._jobs.remove(job)
                if job.future.set_running_or_notify_cancel():
                    job.future.set_result([result for call in job.calls for result in job.results[call]])

    def _fail_jobs(self, error: Exception) -> None:
        self._retire(self._processes)
        jobs, self._jobs, self._job_of, self._queue = self._jobs, [], {}, deque()
        for job in jobs:
            if job.future.set_running_or_notify_cancel():
                job.future.set_exception(error)

    def _any_ready(self) -> bool:
        return any(process.ready for process in self._processes)

    def _hand_out(self) -> None:
        while len(self._processes) < max(1, min(self._size, len(self._job_of))):
            self._processes.append(RewardProcess(self._spec, self._env))
        for process in self._processes:
            # Shares shrink as the queue does: few round trips, and the processes still finish together.
            share = min(process.room, len(self._queue), 1 + len(self._queue) // (4 * self._size))
            if calls := [self._queue.popleft() for _ in range(share)]:
                process.assign({call: self._arguments(self._job_of[call].calls[call]) for call in calls})

    def _arguments(self, requests: list[RewardRequest]) -> tuple[Any, ...]:
        if self._spec.batched:
            return tuple([getattr(request, name) for request in requests] for name in ARGUMENTS)
        return tuple(getattr(requests[0], name) for name in ARGUMENTS)

    def _wait(self) -> None:
        sockets = select.poll()
        for process in self._processes:
            sockets.register(process.socket, select.POLLIN | (select.POLLOUT if process.outbox else 0))
        started = time.monotonic()
        sockets.poll(TICK_S * 1000)
        for process in self._processes:
            process.charge(min(time.monotonic() - started, LONGEST_TICK_S))

    def _attend(self, process: RewardProcess) -> None:
        ended = process.has_ended  # Asked first, so that its last words are read before it is judged.
        for call, outcomes in process.exchange():
            self._record(call, outcomes, process)
        if not process.ready:
            return self._watch_import(process, ended)
        limit = self._config.timeout_s
        if ended:
            lost, reason = process.suspects()[:1], process.describe_end()
        elif lost := [call for call, seconds in process.seconds.items() if seconds > limit]:
            stack = process.dump_stack() if process.running in lost else ""
            reason = f"was still running after reward.timeout_s={limit:g} and was killed{stack}"
        for call in lost:
            process.abandon(call)
            self._record(call, [reason] * len(self._job_of[call].calls[call]), process)
        # An abandoned call that merely awaits does no harm, so the calls beside it may finish first.
        if ended or process.running in process.abandoned or (process.abandoned and not process.seconds):
            self._queue.extendleft(process.seconds)
            self._retire([process])

    def _watch_import(self, process: RewardProcess, ended: bool) -> None:
        limit = max(IMPORT_TIMEOUT_S, self._config.timeout_s)
        if process.unusable:
            reason = process.unusable
        elif ended:
            reason = f"importing the file {process.describe_end()}"
        elif process.import_seconds > limit:
            reason = f"importing the file took over {limit:g} s (a larger reward.timeout_s allows more)"
            reason += process.dump_stack()
        else:
            return
        raise _failure(f"The reward function ({self._spec}) cannot be used: {reason}", process)

    def _record(self, call: int, outcomes: list[Outcome], process: RewardProcess) -> None:
        job = self._job_of.pop(call)
        requests = job.calls[call]
        whole_batch = len(outcomes) > 1 and all(outcome is outcomes[0] for outcome in outcomes)
        for request, outcome in zip(requests[:1] if whole_batch else requests, outcomes, strict=False):
            if isinstance(outcome, str):
                subject = f"a batch of {len(requests)} responses, the first to" if whole_batch else "the response to"
                quoted = f"{request.origin} (data source {request.data_source}): {_quote(request.solution_str)}"
                self._fail_or_skip(
                    f"The reward function ({self._spec}) {outcome}\nIt was scoring {subject} {quoted}", process
                )
        job.results[call] = [RewardResult(None) if isinstance(one, str) else RewardResult(*one) for one in outcomes]

    def _fail_or_skip(self, report: str, process: RewardProcess) -> None:
        if self._config.on_error == "fail":
            raise _failure(f"{report}\nTo leave such responses out instead, set reward.on_error=skip.", process)
        self._skips += 1
        if self._skips <= LOGGED_SKIPS:
            last = "\nFurther skips are counted but not logged." if self._skips == LOGGED_SKIPS else ""
            logger.warning("Skipped under reward.on_error=skip. %s%s", report, last)

    def _retire(self, processes: Iterable[RewardProcess]) -> None:
        for process in list(processes):
            process.kill()
            self._processes.remove(process)


def _function_spec(config: RewardConfig) -> FunctionSpec:
    custom = config.custom_reward_function
    if not custom.path:
        return FunctionSpec(None, "compute_score", {}, batched=False)
    path = custom.path
    if not path.startswith(MODULE_PREFIX):
        path = str(Path(path.removeprefix("file://")).expanduser().absolute())
    return FunctionSpec(path, custom.name, custom.reward_kwargs, batched=config.reward_manager.name == "batch")


def _check_built_in(data_sources: set[str]) -> str:
    sources = sorted(data_sources)
    if unknown := [source for source in sources if scorers.find_scorer(source) is None]:
        more = f" and {len(unknown) - 10} more" if len(unknown) > 10 else ""
        raise ConfigError(
            f"No scorer for the data source {', '.join(map(repr, unknown[:10]))}{more}.\n"
            f"Set reward.custom_reward_function.path to a Python file, or use one of: {scorers.KNOWN_SOURCES}."
        )
    return f"built-in, for {', '.join(sources)}"


def _failure(message: str, process: RewardProcess) -> RewardError:
    host, signal_name = socket.gethostname(), process.signal_name
    return RewardError(Failure("reward", message, host=host, pid=process.pid, signal=signal_name))


def _quote(response: str) -> str:
    half = QUOTED_CHARACTERS // 2
    return repr(response if len(response) <= QUOTED_CHARACTERS else f"{response[:half]} [...] {response[-half:]}")
