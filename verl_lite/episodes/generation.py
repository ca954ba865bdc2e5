"""Keeps the rollout at work on the episodes' requests, with the right weights.

A colocated rollout decodes only while the trainer waits for it. A separate one decodes all the time, in short calls
from a thread of its own, which stands still while weights are swapped.
"""

import math
import threading
from collections.abc import Callable
from typing import Protocol

from verl_lite.config.plan import RolloutPlan
from verl_lite.episodes.requests import Requests
from verl_lite.errors import WorkerError
from verl_lite.progress import report_progress
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.workers.rollout_workers import RolloutWorkers

# With prompts ahead, the engines report back this often. It bounds the wait for a weight swap.
CALL_S = 0.5
TURN_CALL_S = 0.2  # A turn that has ended waits no longer than this for the others.
IDLE_PAUSE_S = 0.005
# From the failure of a separate rollout and the trainer's version to a new rollout. It raises where there is none.
ReplaceRollout = Callable[[WorkerError, int], RolloutWorkers]


class Generation(Protocol):
    def publish(self, version: int, metrics: StepMetrics, at_once: bool = False) -> int:
        """The trainer has this version. Returns the one that will draw the next tokens, which may be older."""
        ...

    def work(self, metrics: StepMetrics) -> bool:
        """The trainer is waiting. Returns whether that time has been used, or else the caller should rest."""
        ...

    def release(self, metrics: StepMetrics) -> None:
        """The trainer is going to use its devices."""

    def close(self) -> None: ...


def _call_seconds(plan: RolloutPlan) -> float:
    return TURN_CALL_S if plan.has_turns else CALL_S if plan.answers_early else math.inf


class ColocatedGeneration:
    def __init__(self, plan: RolloutPlan, rollout: RolloutWorkers, requests: Requests) -> None:
        self._rollout, self._requests, self._call_s = rollout, requests, _call_seconds(plan)
        self._version, self._is_awake = 0, False

    def publish(self, version: int, metrics: StepMetrics, at_once: bool = False) -> int:
        self._version = version
        return version

    def work(self, metrics: StepMetrics) -> bool:
        if not self._requests.unfinished:
            return False
        if not self._is_awake:
            with metrics.timed("update_weights"):
                self._rollout.update_weights(self._version)
            self._is_awake = True
        with metrics.timed("gen"):
            self._requests.advance(self._rollout.role, self._call_s)
        return True

    def release(self, metrics: StepMetrics) -> None:
        """Unfinished responses keep their tokens, and go on under the next weights."""
        if self._is_awake:
            with metrics.timed("update_weights"):
                self._rollout.role.sleep()
        self._is_awake = False

    def close(self) -> None:
        pass


class SeparateGeneration:
    def __init__(
        self, plan: RolloutPlan, rollout: RolloutWorkers, requests: Requests, version: int, replace: ReplaceRollout
    ) -> None:
        self._plan, self._rollout, self._requests, self._replace = plan, rollout, requests, replace
        self._rollout_version = self._trainer_version = version
        self._resume()

    def publish(self, version: int, metrics: StepMetrics, at_once: bool = False) -> int:
        self._trainer_version = version
        if version - self._rollout_version >= (1 if at_once else self._plan.steps_between_syncs):
            with metrics.timed("update_weights"):
                self._recovering(self._swap_weights)
        self.work(metrics)
        return self._rollout_version

    def work(self, metrics: StepMetrics) -> bool:
        self._recovering(self._raise_if_failed)
        return False

    def release(self, metrics: StepMetrics) -> None:
        pass

    def close(self) -> None:
        self._pausing.set()
        self._thread.join(2 * CALL_S)  # A longer call ends when its group is closed.

    def _swap_weights(self) -> None:
        self._pause()
        self._raise_if_failed()
        self._rollout.update_weights(self._trainer_version)
        self._rollout_version = self._trainer_version
        self._resume()

    def _recovering(self, action: Callable[[], None]) -> None:
        try:
            action()
        except WorkerError as error:
            if error.failure.group != "rollout":
                raise
            self._pause()
            self._rollout = self._replace(error, self._trainer_version)
            self._rollout_version = self._trainer_version
            self._requests.start_again()
            self._resume()

    def _raise_if_failed(self) -> None:
        self._rollout.group.raise_if_failed()
        if self._error:
            raise self._error

    def _pause(self) -> None:
        self._pausing.set()
        while self._thread.is_alive():
            self._thread.join(0.2)
            report_progress()  # The rollout's own watchdog limits its call.

    def _resume(self) -> None:
        self._pausing = threading.Event()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._keep_generating, name="generation", daemon=True)
        self._thread.start()

    def _keep_generating(self) -> None:
        try:
            while not self._pausing.wait(0 if self._requests.unfinished else IDLE_PAUSE_S):
                if self._requests.unfinished:
                    self._requests.advance(self._rollout.role, _call_seconds(self._plan))
        except Exception as error:
            self._error = error
