"""The single controller: runs the training loop over its workers, and starts them again when one fails."""

import logging
import os
import socket
import traceback
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from verl_lite.config.loading import config_to_yaml
from verl_lite.config.schema import Config
from verl_lite.config.secrets import has_literal_secret
from verl_lite.controller import cluster
from verl_lite.controller.watchdog.driver import DriverWatch
from verl_lite.episodes.collector import Collector
from verl_lite.errors import (
    ClusterError,
    ConfigError,
    Failure,
    RunFailedError,
    StoppedError,
    VerlLiteError,
    WorkerError,
)
from verl_lite.preflight.run import Preflight, run_preflight
from verl_lite.reward.function import Function
from verl_lite.run import names
from verl_lite.run.checkpoints import Checkpoints
from verl_lite.run.files import checkpoints_in
from verl_lite.run.manifest import Manifest
from verl_lite.run.resuming import changed_settings, report_changes
from verl_lite.run.run_folder import RunFolder
from verl_lite.run.state import TrainState
from verl_lite.run.stopping import StopRequest
from verl_lite.trainer.deployment import Deployment
from verl_lite.trainer.health import add_memory_advice
from verl_lite.trainer.identity import checkpoint_contents
from verl_lite.trainer.loop import Steps, TrainingLoop, is_finished
from verl_lite.trainer.recorder import Recorder
from verl_lite.trainer.restarts import Restarts
from verl_lite.trainer.step import RlSteps
from verl_lite.utils.frozen_heap import frozen_heap

log = logging.getLogger("verl_lite")


class RayPPOTrainer:
    """`RayPPOTrainer(load_config(overrides)).fit()`. The constructor runs the pre-flight, and starts no worker.

    `reward_fn` takes the place of the config's reward function. Give one callable, or a list of them.
    """

    def __init__(self, config: Config, reward_fn: Function | Sequence[Function] = ()) -> None:
        self._preflight = self.check(config, (reward_fn,) if callable(reward_fn) else tuple(reward_fn))
        self._context = self._preflight.context
        self.config = self._context.config
        self._config_yaml = config_to_yaml(self.config)
        self._folder = RunFolder(self.config.trainer)
        self._checkpoints = Checkpoints(self.config, checkpoint_contents(self._context), self._folder)
        self._stop = StopRequest()
        self._watch = DriverWatch(self.config.watchdog)

    @staticmethod
    def check(config: Config, reward_functions: tuple[Function, ...] = ()) -> Preflight:
        if config.sft.enable:
            raise ConfigError("This config has sft.enable=true. Train it with python -m verl_lite.main_sft.")
        return run_preflight(config, reward_functions)

    def fit(self) -> dict[str, float]:
        """Train to the end, and return the last step's metrics. Raises a `VerlLiteError` that names the cause."""
        with self._folder.held(), self._stop.listening():
            try:
                with self._watch.watching(self._folder.path / names.FAILURE):
                    return self._fit()
            except RunFailedError as error:
                if self._stop.signal_number and "driver" not in error.failure.stacks:
                    # The signal that asked us to stop may have reached the workers too.
                    detail = f"It could not save: {error.failure.message}"
                    raise StoppedError(self._stop.signal_number, detail) from error
                self._folder.write_failure(error.failure)
                if error.failure.kind == "node_lost" and not self._watch.may_exit:  # The process lives on.
                    cluster.forget_lost_ray()
                raise
            except (StoppedError, KeyboardInterrupt) as stop:
                self._folder.note("stop", str(stop) or "Interrupted")
                raise

    def _fit(self) -> dict[str, float]:
        with Recorder(self.config, self._context.inputs.tokenizer, self._context.total_steps, self._folder) as recorder:
            recorder.console.print(self._preflight.describe())
            self._train_with_restarts(recorder)
            self._folder.note("finish", "Finished")
            recorder.console.show_summary(self._folder.path, self._checkpoints.last_saved)
            return recorder.last_metrics

    def _train_with_restarts(self, recorder: Recorder) -> None:
        restarts = Restarts(self.config.trainer.max_restarts, self._stop)
        self._restarts = restarts
        while True:
            try:
                return self._attempt(recorder)
            except ClusterError as error:
                if not restarts.earlier:
                    raise
                log.warning(f"The restart failed: {error}")  # The first cause stays the last word.
                raise WorkerError(restarts.earlier[-1]) from error
            except WorkerError as error:
                if any(error.failure is one for one in restarts.earlier):  # There was no room for a new rollout.
                    raise
                failure = error.failure
                add_memory_advice(failure)
                if restarts.repeats(failure):
                    failure.message += "\nThis is the second time at this step, so another restart would not help."
                if not restarts.allows(failure):
                    raise
                restarts.note(failure, "Restarting")
                if failure.kind == "node_lost":
                    cluster.forget_lost_ray()

    def _attempt(self, recorder: Recorder) -> None:
        self._folder.step = None
        try:
            self._resume_and_train(recorder)
        except RunFailedError as error:
            error.failure.step = self._folder.step
            raise
        except VerlLiteError:
            raise
        except (Exception, SystemExit) as error:  # A full disk, say, or a user's advantage estimator.
            message = f"In the driver:\n{traceback.format_exc().rstrip()}"
            failure = Failure("raised", message, host=socket.gethostname(), pid=os.getpid(), step=self._folder.step)
            raise RunFailedError(failure) from error
        finally:
            self._stop.can_save = False
            self._checkpoints.discard_unfinished()

    def _resume_and_train(self, recorder: Recorder) -> None:
        with ExitStack() as cleanup:
            with self._watch.slow():
                loop = self._start(recorder, cleanup)
            if loop:
                with frozen_heap():
                    loop.run()

    def _start(self, recorder: Recorder, cleanup: ExitStack) -> TrainingLoop | None:
        """Returns None where the checkpoint has nothing left to do."""
        checkpoint, manifest = self._checkpoints.find() or (None, None)
        self._folder.identify(checkpoint)
        state = TrainState.start(self.config, self._context.inputs.train, manifest.state if manifest else None)
        if checkpoint and manifest and not self.config.trainer.val_only:
            self._note_changes(checkpoint, manifest, state)
            if is_finished(self._context, state) and not state.validation_pending:
                self._report_finished(checkpoint, manifest, state, recorder)
                return None

        self._folder.clear_failure()
        recorder.loggers()
        deployment = self._start_workers(checkpoint, cleanup)
        steps = self._start_steps(deployment, state, cleanup)
        # The folder changes only now, so that a launch that cannot start leaves the earlier run in place.
        self._take_over_folder(checkpoint, manifest, state, recorder)
        return TrainingLoop(
            self._context, state, deployment, steps, self._checkpoints, recorder, self._stop, self._watch
        )

    def _start_workers(self, checkpoint: Path | None, cleanup: ExitStack) -> Deployment:
        deployment = Deployment(self._context, self._folder, self._restarts, cleanup)
        if not (self._folder.path / names.CONFIG).exists():  # An earlier run's stays with its other files for now.
            self._write_config()
        deployment.load_models()
        if checkpoint:
            self._checkpoints.load(deployment.models, checkpoint)
            log.info(f"Resumed from {checkpoint}.")
        return deployment

    def _start_steps(self, deployment: Deployment, state: TrainState, cleanup: ExitStack) -> Steps:
        rollout = deployment.start_rollout(state.step, self._watch)
        collector = Collector(self._context, state.prompts, deployment.models, rollout)
        cleanup.callback(collector.close)
        return RlSteps(self._context, deployment.models, collector)

    def _take_over_folder(
        self, checkpoint: Path | None, manifest: Manifest | None, state: TrainState, recorder: Recorder
    ) -> None:
        folder = self._folder
        folder.rewind(checkpoint, state.step)
        self._write_config()
        if not self.config.trainer.val_only:
            if state.best_step not in checkpoints_in(folder.root):
                state.forget_best()
            self._checkpoints.write_pointers(state)
            recorder.loggers().rewind(state.step + 1 if checkpoint else 0)
            if manifest:  # A kill may have come between the checkpoint and its line of metrics.
                folder.merge_metrics(state.step, manifest.metrics)
        elif folder.path != folder.root:
            log.info(f"The results go to {folder.path}, apart from the training run's.")
        folder.note("resume" if checkpoint else "start", f"From step {state.step}")

    def _report_finished(self, checkpoint: Path, manifest: Manifest, state: TrainState, recorder: Recorder) -> None:
        if self._folder.ledger.owns(checkpoint):
            self._folder.merge_metrics(state.step, manifest.metrics)
        log.info(
            f"{checkpoint} is already at the last step. Raise trainer.total_training_steps to go on, or set "
            "trainer.resume_mode=disable to start again."
        )
        recorder.last_metrics = {"step": state.step} | manifest.metrics

    def _note_changes(self, checkpoint: Path, manifest: Manifest, state: TrainState) -> None:
        changes = changed_settings(self.config, checkpoint, manifest)
        if changes:
            report = report_changes(changes)
            log.info(report)
            self._folder.note("changed", report)
        if changes.keys() & {"trainer.best_checkpoint_metric", "trainer.best_checkpoint_mode"}:
            state.forget_best()
        if any("reward." in key for key in changes):  # The new reward may lack a component that the old one had.
            state.found_inputs.clear()

    def _write_config(self) -> None:
        self._folder.write_config(self._config_yaml, private=has_literal_secret(self.config))
