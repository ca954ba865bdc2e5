"""The workers of one attempt at a run: starts them, builds and checks their roles, and replaces a lost rollout."""

import json
import logging
from contextlib import ExitStack
from functools import partial

from verl_lite.controller import RayWorkerGroup, cluster
from verl_lite.controller.watchdog.driver import DriverWatch
from verl_lite.episodes.colocated import ColocatedRollout
from verl_lite.episodes.rollout_workers import RolloutWorkers
from verl_lite.episodes.separate import SeparateRollout
from verl_lite.errors import ClusterError, Failure, RunFailedError, WorkerError
from verl_lite.preflight.workers import check_loaded_models, check_rollout, check_visible_on_nodes, check_workers_memory
from verl_lite.run import names
from verl_lite.run.context import RunContext
from verl_lite.run.run_folder import RunFolder
from verl_lite.trainer.health import add_memory_advice
from verl_lite.trainer.restarts import Restarts
from verl_lite.workers.group import Models, model_roles, start_workers
from verl_lite.workers.sync import WeightSender

log = logging.getLogger("verl_lite")


class Deployment:
    """The constructor starts the processes, which end with `cleanup`. No model loads until all have their place."""

    def __init__(self, context: RunContext, folder: RunFolder, restarts: Restarts, cleanup: ExitStack) -> None:
        self._context = context
        self._config = context.config
        self._folder = folder
        self._restarts = restarts
        self._trainers = cleanup.enter_context(start_workers(self._config))
        self._trainers.name = "trainer" if context.plan.rollout.is_separate else None
        self._trainer_hosts = {worker["host"] for worker in self._trainers.describe_workers()}
        self._rollout_cleanup = cleanup.enter_context(ExitStack())
        self._rollout_group = self._start_rollout_workers() if context.plan.rollout.is_separate else None
        self._list_workers()

    def load_models(self) -> None:
        if cluster.joins_a_cluster():
            for group in filter(None, [self._trainers, self._rollout_group]):
                check_visible_on_nodes(self._config, group)
        check_workers_memory(self._context, self._trainers)
        self.models = Models(self._config, self._context.plan, self._trainers)
        check_loaded_models(self._context, self._trainers)
        if self._context.inputs.judge:
            self.models.judge.start_asleep(self._context.inputs.judge.context)
        if self._rollout_group:
            self._trainers.add_role("weight_sender", partial(WeightSender, self._config, self._context.plan))

    def start_rollout(self, version: int, watch: DriverWatch) -> RolloutWorkers:
        """Call this last, so that vLLM sees the memory that the models leave, and gets a checkpoint's weights."""
        plan = self._context.plan
        self._rollout: RolloutWorkers
        if plan.rollout.is_separate:
            self._rollout = SeparateRollout(self._config, plan, self._trainers, watch.slow()(self._replace_rollout))
        else:
            self._rollout = ColocatedRollout(self._config, plan)
        self._start_engines(version)
        return self._rollout

    def at_step(self, step: int) -> None:
        self._folder.step = step
        for group in filter(None, [self._trainers, self._rollout_group]):
            group.step = step

    def _start_rollout_workers(self) -> RayWorkerGroup:
        group = self._rollout_cleanup.enter_context(start_workers(self._config, beside=self._trainers))
        group.step = self._trainers.step
        group.on_failure(self._pass_on)
        return group

    def _start_engines(self, version: int) -> None:
        packs = not self.models.actor.describe()["why_not_packed"]
        trials = self._rollout.start(self._rollout_group or self._trainers, packs, version)
        check_rollout(self._config, self._rollout.role, trials, self.models.actor)

    def _pass_on(self, error: RunFailedError) -> None:
        """A rollout that will not be replaced ends the run even in an update, unless a stop may still save."""
        if not (self._can_replace(error.failure) or self._restarts.is_stopping):
            self._trainers.fail(error)

    def _can_replace(self, failure: Failure) -> bool:
        takes_the_trainer = failure.kind == "node_lost" and failure.host in (None, *self._trainer_hosts)
        return self._restarts.allows(failure) and not (takes_the_trainer or self._trainers.closed)

    def _replace_rollout(self, error: WorkerError, version: int) -> None:
        while self._can_replace(error.failure):
            add_memory_advice(error.failure)
            self._restarts.note(error.failure, "Replacing the rollout's workers")
            self._rollout_cleanup.close()
            try:
                self._rollout_group = self._start_rollout_workers()
                self._list_workers()
                self._start_engines(version)
                return
            except ClusterError as shortage:
                log.warning(f"The rollout could not be replaced: {shortage}")  # The first cause stays the last word.
                break
            except WorkerError as later:
                if later.failure.group != "rollout":
                    raise
                error = later
        raise error

    def _list_workers(self) -> None:
        roles = list(model_roles(self._config, self._context.plan))
        trainers = self._trainers.describe_workers()
        colocated = roles if self._config.sft.enable else [*roles, "rollout"]
        listing = [worker | {"roles": colocated} for worker in trainers]
        if self._rollout_group:
            rollouts = self._rollout_group.describe_workers()
            listing = [worker | {"group": "trainer", "roles": roles} for worker in trainers]
            listing += [worker | {"group": "rollout", "roles": ["rollout"]} for worker in rollouts]
        self._folder.write(names.WORKERS, json.dumps(listing, indent=2))
