"""The driver's side of the weight sync. The rollout is a role of the trainer's workers, or has workers of its own."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from verl_lite.batch import Batch
from verl_lite.config.plan import Plan
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.controller.dispatch import gathered
from verl_lite.errors import Failure, WorkerError
from verl_lite.progress import report_progress
from verl_lite.workers import sync
from verl_lite.workers.rollout import Rollout

# A broken link is nearly always the echo of a dead rollout worker, and its watchdog needs a moment to say which.
CAUSE_WAIT_S = 5


class RolloutWorkers(ABC):
    def __init__(self, config: Config, plan: Plan, group: RayWorkerGroup, source: sync.WeightSource) -> None:
        ranks_an_engine = config.actor_rollout_ref.rollout.tensor_model_parallel_size
        group.add_role("rollout", partial(Rollout, config, plan, source), ranks_an_engine)
        self.group, self.role = group, group.role("rollout", Rollout)

    def start(self, packs: bool, version: int) -> None:
        self._with_weights(lambda: self.role.start(packs, version))

    def update_weights(self, version: int) -> None:
        self._with_weights(lambda: self.role.update_weights(version))

    def sample_trial(self, version: int) -> list[Batch]:
        """Each rank's samples, after a sync like that of any step."""
        self.update_weights(version)
        return gathered(self.role.sample_trial())

    @abstractmethod
    def _with_weights(self, call: Callable[[], None]) -> None:
        """Make a call in which the rollout reads its source once."""


class ColocatedRollout(RolloutWorkers):
    """Each rank reads the weights from the actor in its own process."""

    def __init__(self, config: Config, plan: Plan, trainers: RayWorkerGroup) -> None:
        super().__init__(config, plan, trainers, sync.from_this_process)

    def sample_trial(self, version: int) -> list[Batch]:
        """The engine sleeps before and after, as it does around a step, so that the actor has its memory."""
        self.role.sleep()
        trials = super().sample_trial(version)
        self.role.sleep()
        return trials

    def _with_weights(self, call: Callable[[], None]) -> None:
        call()


class SeparateRollout(RolloutWorkers):
    """The trainer broadcasts the weights while the rollout's ranks load them. None of them pass through the driver."""

    def __init__(self, config: Config, plan: Plan, group: RayWorkerGroup, trainers: RayWorkerGroup) -> None:
        group.add_role("weight_receiver", partial(sync.WeightReceiver, config, plan))
        super().__init__(config, plan, group, sync.from_the_trainer)
        self._sender = trainers.role("weight_sender", sync.WeightSender)
        receiver = group.role("weight_receiver", sync.WeightReceiver)
        specs, address = gathered(self._sender.describe())[0], receiver.listen()
        self._together(lambda: receiver.connect(address, specs), lambda: self._sender.connect(address, specs))

    def _with_weights(self, call: Callable[[], None]) -> None:
        self._together(call, lambda: gathered(self._sender.send())[0])

    def _together(self, on_rollout: Callable[[], None], on_trainer: Callable[[], str | None]) -> None:
        self.group.raise_if_failed()
        with ThreadPoolExecutor(1, "weight-sync") as thread:
            receiving = thread.submit(on_rollout)
            try:
                problem, deadline = on_trainer(), time.monotonic() + CAUSE_WAIT_S
                while not wait([receiving], 0.2).done:
                    report_progress()  # The rollout's own watchdog limits this wait.
                    if problem and time.monotonic() > deadline:
                        self._fail(problem)
            except BaseException:
                self.group.close()  # Its ranks would wait for the trainer for ever.
                raise
        receiving.result()
        if problem:  # The rollout has all of these weights, but the link would carry no others.
            self._fail(problem)
            self.group.raise_if_failed()

    def _fail(self, problem: str) -> None:
        message = f"The trainer could not send its weights to the rollout: {problem}"
        self.group.fail(WorkerError(Failure("raised", message, method="weight_sender.send")))
