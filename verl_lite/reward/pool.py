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
from itertools import pairwise
from typing import Any

import cloudpickle

from verl_lite.config.rewards import RewardConfig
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
# A run adds these to `extra_info`.
ADDED_KEYS = ("truncated", "num_turns", "turn_scores", "tool_rewards", "rollout_reward_scores", "agent_result")
LOGGED_SKIPS = 5
LONGEST_BACKOFF_S = 60
QUOTED_CHARACTERS = 600

logger = logging.getLogger("verl_lite")


@dataclass(eq=False)
class _Job:
    """One submit. `outcomes` gets an entry for each pair of a function's index and a request's index."""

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
    """Scores responses in supervised processes. `functions` are the reward functions that were given from Python."""

    def __init__(
        self, config: RewardConfig, env: Mapping[str, str] | None = None, functions: tuple[Function, ...] = ()
    ) -> None:
        self._config = config
        self._spec = _function_spec(config, functions)
        self._skips = 0
        self._retries = 0
        self._open_calls: dict[Future[Any], tuple[Call, _Job, range, int]] = {}
        self._wants: list[Wants] = []
        self._weights = [1.0] * len(self._spec.names)
        if self._spec.path and config.custom_reward_function.weights:
            self._weights = config.custom_reward_function.weights
        limits = Limits(
            processes=config.num_workers,
            calls_at_once=config.max_concurrency or sys.maxsize,
            calls_in_a_process=config.max_concurrency or MAX_OVERLAP,
            timeout_s=config.timeout_s,
            timeout_key="reward.timeout_s",
            isolates_suspects=config.use_threads,
        )
        self._runner = Supervisor(self._spec, limits, env) if config.num_workers else InDriver(self._spec, env)

    @property
    def takes_ground_truth(self) -> bool:
        """Whether a function names that parameter. For the user's own, `check` finds out."""
        return self._spec.path is None or any(wants.takes_ground_truth for wants in self._wants)

    @property
    def calls_the_judge(self) -> bool:
        return any(wants.calls_the_judge for wants in self._wants)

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
        return self._describe()

    def submit(self, requests: Sequence[RewardRequest]) -> Future[list[RewardResult]]:
        """Start scoring. The future holds a result for each request in order, or a `RewardError`."""
        job = _Job(requests)
        if not requests:
            job.future.set_result([])
        elif self._wants:
            self._start(job)
        else:
            self._runner.facts().add_done_callback(partial(self._start_once_loaded, job))
        return job.future

    def work(self) -> None:
        """The driver's main thread calls this while it waits. Without processes, the functions run here."""
        if isinstance(self._runner, InDriver):
            self._runner.work()

    def excuse(self, seconds: float) -> None:
        """So much time does not count against the limit of any open call."""
        for call, *_ in self._open_calls.copy().values():
            call.excused_s += seconds

    def close(self) -> None:
        """Kill the processes and fail every submit in flight. A later submit starts new processes."""
        self._runner.close()

    def _describe(self) -> str:
        if self._weights == [1.0]:
            description = self._spec.describe()
        else:
            terms = [f"{weight:g} x {name}" for name, weight in zip(self._spec.names, self._weights, strict=True)]
            description = self._spec.describe(" + ".join(terms))
        if all(wants.form != "single" for wants in self._wants):
            description += f", called once for each {'group' if self._spec.manager == 'group' else 'batch'}"
        return description

    def _check_columns(self, wants: Wants, columns: Collection[str]) -> None:
        subject = f"The reward function ({self._spec.describe(wants.name)})"
        present = {*map(plain_name, columns), *ADDED_KEYS}
        missing = [name for name in wants.required_columns if plain_name(name) not in present]
        if missing:
            raise ConfigError(
                f"{subject} cannot be used: it is missing a required argument: {missing[0]!r}.\n"
                f"{how_it_is_called(wants)} The columns are: {', '.join(sorted(columns)) or 'none'}."
            )
        filled = [name for name in wants.columns if name in columns and name not in wants.required_columns]
        if filled:
            logger.info(f"{subject} gets the rows' {', '.join(filled)} in place of None.")
        for name in wants.of_the_run:
            if name in columns:
                logger.warning(f"{subject} gets the run's {name}, and not the rows'. Read theirs from extra_info.")
        for name in wants.defaults:
            if name in columns:
                logger.warning(
                    f"{subject} keeps its default for {name}. To get the column of that name, remove the default."
                )

    def _start_once_loaded(self, job: _Job, facts: Future[list[Wants]]) -> None:
        error = facts.exception()
        if error:
            job.fail(self._as_reward_error(error))
            return
        self._wants = facts.result()
        self._start(job)

    def _start(self, job: _Job) -> None:
        """Each function gets a call for each request, for each group, or for all of them."""
        count = len(job.requests)
        calls = []
        for function_index, wants in enumerate(self._wants):
            spans = [range(count)]
            if wants.form == "single":
                spans = [range(index, index + 1) for index in range(count)]
            elif self._spec.manager == "group":
                starts = [at for at in range(1, count) if job.requests[at].uid != job.requests[at - 1].uid]
                spans = [range(start, stop) for start, stop in pairwise([0, *starts, count])]
            calls += [self._call(job, function_index, span, tries=0) for span in spans]
        self._runner.submit(calls)

    def _call(self, job: _Job, function_index: int, span: range, tries: int) -> Call:
        requests = [job.requests[index] for index in span]
        call = Call((function_index, requests))
        # A callback that held its own call would be a cycle, which keeps the responses until a collection.
        self._open_calls[call.future] = (call, job, span, tries)
        call.future.add_done_callback(self._record)
        return call

    def _record(self, answer: Future[Any]) -> None:
        """Takes in the answer to one call. The last answer completes the job."""
        call, job, span, tries = self._open_calls.pop(answer)
        error = call.future.exception()
        function_index, requests = call.payload
        if job.has_failed or job.future.cancelled():  # A group that was dropped must not end the run.
            return
        if error and type(error) is not CallFailedError:  # The processes are already gone.
            job.has_failed = True
            job.fail(self._as_reward_error(error))
            return
        if error and tries < self._config.max_retries:
            self._retry(self._call(job, function_index, span, tries + 1), tries, error)
            return

        outcomes = [str(error)] * len(span) if error else call.future.result()
        for request_index, outcome in zip(span, outcomes, strict=True):
            job.outcomes[function_index, request_index] = outcome
        cause = error if isinstance(error, CallFailedError) else CallFailedError("", call.pid)
        try:
            self._judge(self._spec.names[function_index], requests, outcomes, cause)
            if len(job.outcomes) == len(job.requests) * len(self._wants):
                results = [self._result(job, index) for index in range(len(job.requests))]
                if job.future.set_running_or_notify_cancel():
                    job.future.set_result(results)
        except Exception as failure:
            job.has_failed = True
            aborted = self._runner.abort(failure)
            aborted.add_done_callback(partial(job.fail, failure))

    def _retry(self, call: Call, tries: int, error: BaseException) -> None:
        """The waits are spread, so that calls that failed together do not come back together."""
        backoff_s = min(self._config.retry_backoff_s * 2 ** min(tries, 30), LONGEST_BACKOFF_S)
        wait_s = backoff_s * random.uniform(1, 1.5)
        if not self._retries:
            name = self._spec.describe(self._spec.names[call.payload[0]])
            logger.warning(f"The reward function ({name}) {error}\nIt is tried again. Further retries are not logged.")
        self._retries += 1
        call.not_before = time.monotonic() + wait_s
        self._runner.submit([call])

    def _judge(self, name: str, requests: list[RewardRequest], outcomes: list[Outcome], cause: CallFailedError) -> None:
        """Fails or skips each request that has no score. A failure of the whole batch is reported once."""
        subject = "the response to"
        if len(outcomes) > 1 and all(outcome is outcomes[0] for outcome in outcomes):
            subject = f"a batch of {len(requests)} responses, the first to"
            requests = requests[:1]
        for request, outcome in zip(requests, outcomes, strict=False):
            if isinstance(outcome, str):
                report = f"({self._spec.describe(name)}) {outcome}\nIt was scoring {subject}"
                self._fail_or_skip(report, request, cause)

    def _result(self, job: _Job, request_index: int) -> RewardResult:
        outcomes = [job.outcomes[function_index, request_index] for function_index in range(len(self._wants))]
        if all(outcome is None for outcome in outcomes):
            report = f"({self._spec.describe()}) each returned None.\nThey were scoring the response to"
            self._fail_or_skip(report, job.requests[request_index], CallFailedError(""))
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
        if isinstance(error, UnusableProgramError):
            return _failure(self._cannot_be_used(error), error)
        return error

    def _cannot_be_used(self, error: UnusableProgramError) -> str:
        return f"The reward function ({self._spec.describe()}) cannot be used: {error}"


def _function_spec(config: RewardConfig, functions: tuple[Function, ...]) -> FunctionSpec:
    custom = config.custom_reward_function
    model = config.reward_model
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
    return FunctionSpec(
        path=absolute_source(custom.path),
        names=custom.names,
        kwargs=custom.reward_kwargs,
        manager=config.reward_manager.name,
        use_threads=config.use_threads and config.num_workers > 0,
        given=given,
        judge=(model.source.path, model.trust_remote_code) if model.judges else None,
    )


def _check_built_in(data_sources: set[str]) -> str:
    sources = sorted(data_sources)
    unknown = [source for source in sources if scorers.find_scorer(source) is None]
    if unknown:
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
