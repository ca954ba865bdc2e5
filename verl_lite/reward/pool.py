"""Scores responses in supervised processes, and names the response on which the function failed."""

import logging
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from verl_lite.config.schema import RewardConfig
from verl_lite.errors import ConfigError, Failure, RewardError
from verl_lite.reward import scorers
from verl_lite.reward.function import ARGUMENTS, FunctionSpec
from verl_lite.supervisor.calls import Call, CallFailedError, ClosedError, Limits, UnusableProgramError
from verl_lite.supervisor.imports import absolute_source
from verl_lite.supervisor.supervisor import Supervisor

MAX_OVERLAP = 128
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
    messages: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class RewardResult:
    score: float | None  # None only under `on_error=skip`.
    extras: dict[str, Any] = field(default_factory=dict)


@dataclass(eq=False)
class _Job:
    """One submit. A call covers one request, or all of them for a batch function."""

    calls: dict[Call, list[RewardRequest]]
    future: Future[list[RewardResult]] = field(default_factory=Future)
    results: dict[Call, list[RewardResult]] = field(default_factory=dict)
    has_failed: bool = False

    def fail(self, error: Exception, *_: object) -> None:
        if self.future.set_running_or_notify_cancel():
            self.future.set_exception(error)


def has_scorer(config: RewardConfig, data_sources: Iterable[str]) -> bool:
    return bool(config.custom_reward_function.path) or all(map(scorers.find_scorer, data_sources))


class RewardPool:
    def __init__(self, config: RewardConfig, env: Mapping[str, str] | None = None) -> None:
        self._config, self._spec, self._skips = config, _function_spec(config), 0
        # Whether the function names a ground-truth parameter. For the user's own, `check` finds out.
        self.takes_ground_truth = self._spec.path is None
        limits = Limits(config.num_workers, sys.maxsize, MAX_OVERLAP, config.timeout_s, "reward.timeout_s")
        self._supervisor = Supervisor(self._spec, limits, env)

    def check(self, data_sources: set[str]) -> str:
        """Refuse a function or data source that cannot be scored. Returns a description of the scorer in use."""
        if self._spec.path is None:
            return _check_built_in(data_sources)
        try:
            self.takes_ground_truth = self._supervisor.facts().result()
        except UnusableProgramError as error:
            raise ConfigError(self._cannot_be_used(error)) from None
        return f"{self._spec}{', called once for each batch' if self._spec.batched else ''}"

    def submit(self, requests: Sequence[RewardRequest]) -> Future[list[RewardResult]]:
        """Start scoring. The future holds a result for each request in order, or a `RewardError`."""
        if not requests:
            (future := Future[list[RewardResult]]()).set_result([])
            return future
        groups = [list(requests)] if self._spec.batched else [[request] for request in requests]
        job = _Job({Call(self._arguments(group)): group for group in groups})
        for call in job.calls:
            call.future.add_done_callback(partial(self._record, job, call))
        self._supervisor.submit(job.calls)
        return job.future

    def close(self) -> None:
        """Kill the processes and fail every submit in flight. A later submit starts new processes."""
        self._supervisor.close()

    def _arguments(self, requests: list[RewardRequest]) -> tuple[Any, ...]:
        if self._spec.batched:
            return tuple([getattr(request, name) for request in requests] for name in ARGUMENTS)
        return tuple(getattr(requests[0], name) for name in ARGUMENTS)

    def _record(self, job: _Job, call: Call, answer: Future[Any]) -> None:
        if job.has_failed:
            return
        try:
            job.results[call] = self._results(job.calls[call], call)
        except RewardError as error:
            job.has_failed = True
            if isinstance(answer.exception(), ClosedError | UnusableProgramError | RewardError):
                job.fail(error)  # The processes are already gone.
            else:
                self._supervisor.abort(error).add_done_callback(partial(job.fail, error))
        except Exception as error:
            job.has_failed = True
            job.fail(error)
        if len(job.results) == len(job.calls) and job.future.set_running_or_notify_cancel():
            job.future.set_result([result for one in job.calls for result in job.results[one]])

    def _results(self, requests: list[RewardRequest], call: Call) -> list[RewardResult]:
        cause = CallFailedError("", call.pid)
        try:
            outcomes = call.future.result()
        except ClosedError:
            raise RewardError(Failure("reward", "The reward pool was closed while it was scoring.")) from None
        except UnusableProgramError as error:
            raise _failure(self._cannot_be_used(error), error) from None
        except CallFailedError as error:
            outcomes, cause = [str(error)] * len(requests), error
        whole_batch = len(outcomes) > 1 and all(outcome is outcomes[0] for outcome in outcomes)
        for request, outcome in zip(requests[:1] if whole_batch else requests, outcomes, strict=False):
            if isinstance(outcome, str):
                subject = f"a batch of {len(requests)} responses, the first to" if whole_batch else "the response to"
                quoted = f"{request.origin} (data source {request.data_source}): {_quote(request.solution_str)}"
                self._fail_or_skip(
                    f"The reward function ({self._spec}) {outcome}\nIt was scoring {subject} {quoted}", cause
                )
        return [RewardResult(None) if isinstance(one, str) else RewardResult(*one) for one in outcomes]

    def _fail_or_skip(self, report: str, cause: CallFailedError) -> None:
        if self._config.on_error == "fail":
            raise _failure(f"{report}\nTo leave such responses out instead, set reward.on_error=skip.", cause)
        self._skips += 1
        if self._skips <= LOGGED_SKIPS:
            last = "\nFurther skips are counted but not logged." if self._skips == LOGGED_SKIPS else ""
            logger.warning("Skipped under reward.on_error=skip. %s%s", report, last)

    def _cannot_be_used(self, error: UnusableProgramError) -> str:
        return f"The reward function ({self._spec}) cannot be used: {error}"


def _function_spec(config: RewardConfig) -> FunctionSpec:
    custom = config.custom_reward_function
    if not custom.path:
        return FunctionSpec(None, "compute_score", {}, batched=False)
    path = absolute_source(custom.path)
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


def _failure(message: str, cause: CallFailedError) -> RewardError:
    return RewardError(Failure("reward", message, host=socket.gethostname(), pid=cause.pid, signal=cause.signal))


def _quote(response: str) -> str:
    half = QUOTED_CHARACTERS // 2
    return repr(response if len(response) <= QUOTED_CHARACTERS else f"{response[:half]} [...] {response[-half:]}")
