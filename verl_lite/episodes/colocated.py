"""A rollout on the trainer's own workers, in the modes `sync` and `colocate_async`."""

from verl_lite.batch import Batch
from verl_lite.controller import RayWorkerGroup
from verl_lite.controller.dispatch import gathered
from verl_lite.episodes.rollout_workers import RolloutWorkers
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.workers import sync


class ColocatedRollout(RolloutWorkers):
    """The main thread calls the engines, and only while it waits for episodes. They sleep while it trains.

    Each rank wakes with the weights of the actor in its own process.
    """

    _is_awake = False

    def start(self, workers: RayWorkerGroup, packs: bool, version: int) -> list[Batch]:
        self._add_role(workers, sync.from_this_process)
        self.role.start(packs, version)
        self.role.sleep()
        self.role.update_weights(version)
        trials = gathered(self.role.sample_trial())
        self.role.sleep()
        return trials

    def sync_if_due(self, version: int, metrics: StepMetrics, at_once: bool = False) -> int:
        """No sync is ever due, because the engines take the newest weights whenever they wake."""
        return version

    def generate(self, version: int, metrics: StepMetrics) -> bool:
        if not self.router.has_requests:
            return False
        if not self._is_awake:
            with metrics.timed("update_weights"):
                self.role.update_weights(version)
            self._is_awake = True
        with metrics.timed("gen"):
            self._decode_for_a_while()
        return True

    def make_way(self, metrics: StepMetrics) -> None:
        """Unfinished responses keep their tokens, and go on under the next weights."""
        if self._is_awake:
            with metrics.timed("update_weights"):
                self.role.sleep()
        self._is_awake = False

    def close(self) -> None:
        """The engines end with the trainer's workers."""
