"""A rollout on workers of its own, in the mode `separate_async`."""

import threading
from collections.abc import Callable
from functools import partial

from verl_lite.batch import Batch
from verl_lite.config.plan import Plan
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.controller.dispatch import gathered
from verl_lite.episodes.rollout_workers import CALL_S, RolloutWorkers
from verl_lite.errors import WorkerError
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.utils.progress import report_progress
from verl_lite.workers import sync
from verl_lite.workers.broadcast import WeightBroadcast

IDLE_PAUSE_S = 0.005
# After a failure, it calls `start` with new workers and this version, or else raises.
ReplaceWorkers = Callable[[WorkerError, int], None]


class SeparateRollout(RolloutWorkers):
    """A thread named `generation` calls the engines all the time. The main thread stops it for a weight sync."""

    def __init__(self, config: Config, plan: Plan, trainers: RayWorkerGroup, replace_workers: ReplaceWorkers) -> None:
        super().__init__(config, plan)
        self._trainers = trainers
        self._replace_workers = replace_workers
        self._thread: threading.Thread | None = None
        self._must_stop = threading.Event()
        self._error: Exception | None = None

    def start(self, workers: RayWorkerGroup, packs: bool, version: int) -> list[Batch]:
        workers.add_role("weight_receiver", partial(sync.WeightReceiver, self._config, self._plan))
        self._add_role(workers, sync.from_the_trainer)
        self._broadcast = WeightBroadcast(self._trainers, workers)
        self._broadcast.send_during(partial(self.role.start, packs, version))
        self._load_weights(version)
        return gathered(self.role.sample_trial())

    def sync_if_due(self, version: int, metrics: StepMetrics, at_once: bool = False) -> int:
        steps_between_syncs = 1 if at_once else self._plan.rollout.steps_between_syncs
        if version - self._version >= steps_between_syncs:
            with metrics.timed("update_weights"):
                try:
                    self._stop_thread()
                    self._raise_if_failed()
                    self._load_weights(version)
                except WorkerError as error:
                    self._recover(error, version)
        self.generate(version, metrics)
        return self._version

    def generate(self, version: int, metrics: StepMetrics) -> bool:
        """The thread does the work, so this only makes sure that it runs."""
        try:
            self._raise_if_failed()
        except WorkerError as error:
            self._recover(error, version)
        if self._thread is None:
            self._must_stop.clear()
            self._thread = threading.Thread(target=self._keep_generating, name="generation", daemon=True)
            self._thread.start()
        return False

    def make_way(self, metrics: StepMetrics) -> None:
        """These engines have devices of their own."""

    def close(self) -> None:
        self._must_stop.set()
        if self._thread:
            self._thread.join(2 * CALL_S)  # A longer call ends when its workers are closed.

    def _load_weights(self, version: int) -> None:
        self._broadcast.send_during(partial(self.role.update_weights, version))
        self._version = version

    def _recover(self, error: WorkerError, version: int) -> None:
        if error.failure.group != "rollout":
            raise error
        self._stop_thread()
        self._replace_workers(error, version)
        self._error = None
        self.router.resend_all()

    def _raise_if_failed(self) -> None:
        self._workers.raise_if_failed()
        if self._error:
            raise self._error

    def _stop_thread(self) -> None:
        self._must_stop.set()
        while self._thread and self._thread.is_alive():
            self._thread.join(0.2)
            report_progress()  # The rollout's own watchdog limits its call.
        self._thread = None

    def _keep_generating(self) -> None:
        try:
            while not self._must_stop.is_set():
                if self.router.has_requests:
                    self._decode_for_a_while()
                else:
                    self._must_stop.wait(IDLE_PAUSE_S)
        except Exception as error:
            self._error = error
