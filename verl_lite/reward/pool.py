"""Scores responses with the reward functions, adds up their results, and names the response on which one failed."""

import logging
import random
import socket
import sys
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import cloudpickle

from verl_lite.config.schema import RewardConfig
from verl_lite.data.records import plain_name
from verl_lite.errors import ConfigError, Failure, RewardError
from verl_lite.reward import scorers
from verl_lite.reward.arguments import RewardRequest, Wants
from verl_lite.reward.function import Function, FunctionSpec, how_it_is_called
from verl_lite.reward.results import Outcome, RewardResult, combined
from verl_lite.supervisor.calls import Call, CallFailedError, ClosedError, Limits, UnusableProgramError
from verl_lite.supervisor.imports import absolute_source
from verl_lite.supervisor.in_driver import InDriver
from verl_lite.supervisor.supervisor import Supervisor

MAX_OVERLAP = 128
ADDED_KEYS = ("truncated", "num_turns", "tool_rewards")  # A run adds these to `extra_info`.
LOGGED_SKIPS = 5
LONGEST_BACKOFF_S = 60
QUOTED_CHARACTERS = 600

logger = logging.getLogger("verl_lite")


@dataclass(eq=False)
class _Job:
    """One submit. `outcomes` gets an entry for each pair of a function's number and a request's."""

    requests: Sequence[RewardRequest]
    future: Future[list[RewardResult]] = field(default_factory=Future)
    outcomes: dict[tuple[int, int], Outcome] = field(default_factory=dict)
    has_failed: bool = False

    def fail(self, error: Exception, *_: object) -> None:
        if self.future.set_running_or_notify_cancel():
            self.future.set_exception(error)


def has_scorer(config: RewardConfig, data_sources: Iterable[str]) -> bool:
    return bool(config.custom_reward_function.path) or all(map(scorers.find_scorer, data_sources))


class RewardPool:
    """`functions` are those that the caller gave from Python."""

    def __init__(
        self, config: RewardConfig, env: Mapping[str, str] | None = None, functions: tuple[Function, ...] = ()
    ) -> None:
        self._config, self._spec, self._skips, self._retries = config, _function_spec(config, functions), 0, 0
        self._weights = (self._spec.path and config.custom_reward_function.weights) or [1.0] * len(self._spec.names)
        self._wants: list[Wants] = []
        at_once = config.max_concurrency or sys.maxsize
        limits = Limits(
            config.num_workers,
            at_once,
            config.max_concurrency or MAX_OVERLAP,
            config.timeout_s,
            "reward.timeout_s",
            config.use_threads,
        )
        self._runner = Supervisor(self._spec, limits, env) if config.num_workers else InDriver(self._spec, env)

    @property
    def takes_ground_truth(self) -> bool:
        """Whether a function names that parameter. For the user's own, `check` finds out."""
        return self._spec.path is None or any(wants.takes_ground_truth for wants in self._wants)

    def check(self, data_sources: set[str], columns: Collection[str] = ()) -> str:
        """Refuse a function or data source that cannot be scored. Returns a description of the scorer in use."""
        if self._spec.path is None:
            return _check_built_in(data_sources)
        facts = self._runner.facts()
        self.work()
        try:
            self._wants = facts.result()
        except UnusableProgramError as error:
            raise ConfigError(self._cannot_be_used(error)) from None
        for wants in self._wants:
            self._check_columns(wants, columns)
        weighted = [f"{weight:g} x {name}" for name, weight in zip(self._spec.names, self._weights, strict=True)]
        shown = self._spec.describe(" + ".join(weighted)) if self._weights != [1.0] else self._spec.describe()
        return shown + ", called once for each batch" * all(wants.form != "single" for wants in self._wants)

    def submit(self, requests: Sequence[RewardRequest]) -> Future[list[RewardResult]]:
        """Start scoring. The future holds a result for each request in order, or a `RewardError`."""
        job = _Job(requests)
        if not requests:
            job.future.set_result([])
        elif self._wants:
            self._start(job)
        else:
            self._runner.facts().add_done_callback(partial(self._start, job))
        return job.future

    def work(self) -> None:
        """The driver's main thread calls this while it waits. Without processes, the functions run here."""
        if isinstance(self._runner, InDriver):
            self._runner.work()

    def close(self) -> None:
        """Kill the processes and fail every submit in flight. A later submit starts new processes."""
        self._runner.close()

    def _check_columns(self, wants: Wants, columns: Collection[str]) -> None:
        present, subject = (
            {*map(plain_name, columns), *ADDED_KEYS},
            f"The reward function ({self._spec.describe(wants.name)})",
        )
        if missing := [name for name in wants.required_columns if plain_name(name) not in present]:
            raise ConfigError(
                f"{subject} cannot be used: it is missing a required argument: {missing[0]!r}.\n"
                f"{how_it_is_called(wants)} The columns are: {', '.join(sorted(columns)) or 'none'}."
            )
        if filled := [name for name in wants.columns if name in columns and name not in wants.required_columns]:
            logger.info(f"{subject} gets the rows' {', '.join(filled)} in place of None.")
        for name in (name for name in wants.defaults if name in columns):
            logger.warning(
                f"{subject} keeps its default for {name}. To get the column of that name, remove the default."
            )

    def _start(self, job: _Job, facts: Future[list[Wants]] | None = None) -> None:
        if facts and (error := facts.exception()):
            return job.fail(self._as_reward_error(error))
        self._wants = facts.result() if facts else self._wants
        calls, everything = [], range(len(job.requests))
        for number, wants in enumerate(self._wants):
            spans = [everything[at : at + 1] for at in everything] if wants.form == "single" else [everything]
            calls += [self._call(job, number, span, tries=0) for span in spans]
        self._runner.submit(calls)

    def _call(self, job: _Job, number: int, span: range, tries: int) -> Call:
        call = Call((number, [job.requests[at] for at in span]))
        call.future.add_done_callback(lambda _: self._record(job, call, span, tries))
        return call

    def _record(self, job: _Job, call: Call, span: range, tries: int) -> None:
        error, (number, requests) = call.future.exception(), call.payload
        if job.has_failed:
            return
        if error and type(error) is not CallFailedError:  # The processes are already gone.
            job.has_failed = True
            return job.fail(self._as_reward_error(error))
        if error and tries < self._config.max_retries:
            return self._retry(self._call(job, number, span, tries + 1), tries, error)
        outcomes = [str(error)] * len(span) if error else call.future.result()
        job.outcomes |= {(number, at): outcome for at, outcome in zip(span, outcomes, strict=True)}
        try:
            cause = error if isinstance(error, CallFailedError) else CallFailedError("", call.pid)
            self._judge(self._spec.names[number], requests, outcomes, cause)
            if len(job.outcomes) == len(job.requests) * len(self._wants):
                results = [self._result(job, at) for at in range(len(job.requests))]
                if job.future.set_running_or_notify_cancel():
                    job.future.set_result(results)
        except Exception as failure:
            job.has_failed = True
            self._runner.abort(failure).add_done_callback(partial(job.fail, failure))

    def _retry(self, call: Call, tries: int, error: BaseException) -> None:
        """The waits are spread, so that calls that failed together do not come back together."""
        wait = min(self._config.retry_backoff_s * 2 ** min(tries, 30), LONGEST_BACKOFF_S) * random.uniform(1, 1.5)
        if not self._retries:
            name = self._spec.describe(self._spec.names[call.payload[0]])
            logger.warning(f"The reward function ({name}) {error}\nIt is tried again. Further retries are not logged.")
        self._retries, call.not_before = self._retries + 1, time.monotonic() + wait
        self._runner.submit([call])

    def _judge(self, name: str, requests: list[RewardRequest], outcomes: list[Outcome], cause: CallFailedError) -> None:
        whole_batch = len(outcomes) > 1 and all(outcome is outcomes[0] for outcome in outcomes)
        for request, outcome in zip(requests[:1] if whole_batch else requests, outcomes, strict=False):
            if isinstance(outcome, str):
                subject = f"a batch of {len(requests)} responses, the first to" if whole_batch else "the response to"
                self._fail_or_skip(f"({self._spec.describe(name)}) {outcome}\nIt was scoring {subject}", request, cause)

    def _result(self, job: _Job, at: int) -> RewardResult:
        outcomes = [job.outcomes[number, at] for number in range(len(self._wants))]
        if all(outcome is None for outcome in outcomes):
            report = f"({self._spec.describe()}) each returned None.\nThey were scoring the response to"
            self._fail_or_skip(report, job.requests[at], CallFailedError(""))
        return combined(self._spec.names, self._weights, outcomes)

    def _fail_or_skip(self, report: str, request: RewardRequest, cause: CallFailedError) -> None:
        quoted = f"{request.origin} (data source {request.data_source}): {_quote(request.solution_str)}"
        report = f"The reward function {report} {quoted}"
        if self._config.on_error == "fail":
            raise _failure(f"{report}\nTo leave such responses out instead, set reward.on_error=skip.", cause)
        self._skips += 1
        if self._skips <= LOGGED_SKIPS:
            last = "\nFurther skips are counted but not logged." if self._skips == LOGGED_SKIPS else ""
            logger.warning("Skipped under reward.on_error=skip. %s%s", report, last)

    def _as_reward_error(self, error: Any) -> Exception:
        if isinstance(error, ClosedError):
            return RewardError(Failure("reward", "The reward pool was closed while it was scoring."))
        return _failure(self._cannot_be_used(error), error) if isinstance(error, UnusableProgramError) else error

    def _cannot_be_used(self, error: UnusableProgramError) -> str:
        return f"The reward function ({self._spec.describe()}) cannot be used: {error}"


def _function_spec(config: RewardConfig, functions: tuple[Function, ...]) -> FunctionSpec:
    custom, batched = config.custom_reward_function, config.reward_manager.name == "batch"
    if not custom.path:
        return FunctionSpec(None, ("compute_score",), {})
    if custom.weights and len(custom.weights) != len(custom.names):
        raise ConfigError(f"reward.custom_reward_function.weights has {len(custom.weights)} for {list(custom.names)}.")
    try:
        given = cloudpickle.dumps(functions) if functions and config.num_workers else functions
    except Exception as error:  # Any object's own __reduce__ may raise anything.
        raise ConfigError(
            f"The reward function cannot be sent to another process: {error}. Build what it holds inside the function, "
            "or set reward.num_workers=0 to run it in this process."
        ) from None
    use_threads = config.use_threads and config.num_workers > 0
    return FunctionSpec(absolute_source(custom.path), custom.names, custom.reward_kwargs, batched, use_threads, given)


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
