"""The training loop over one worker group."""

from verl_lite.controller import RayWorkerGroup
from verl_lite.controller.watchdog.driver import DriverWatch
from verl_lite.errors import ConfigError, StoppedError
from verl_lite.preflight import Preflight
from verl_lite.reward.pool import RewardPool
from verl_lite.run.run_folder import RunFolder
from verl_lite.trainer.checkpoints import Checkpoints
from verl_lite.trainer.experience import Experience
from verl_lite.trainer.health import HealthCheck
from verl_lite.trainer.metrics import StepMetrics, validation_metrics
from verl_lite.trainer.recorder import Recorder
from verl_lite.trainer.state import TrainState
from verl_lite.trainer.step import train_step
from verl_lite.trainer.stopping import StopRequest
from verl_lite.trainer.updates import Updater


def is_finished(preflight: Preflight, state: TrainState) -> bool:
    trainer = preflight.config.trainer
    # Dynamic sampling uses up the epochs in fewer steps than planned.
    out_of_data = trainer.total_training_steps is None and state.sampler.epoch >= trainer.total_epochs
    return state.step >= preflight.total_steps or out_of_data


class TrainingLoop:
    def __init__(
        self,
        preflight: Preflight,
        state: TrainState,
        workers: RayWorkerGroup,
        pool: RewardPool,
        checkpoints: Checkpoints,
        recorder: Recorder,
        folder: RunFolder,
    ) -> None:
        self._preflight, self._config, self._state, self._workers = preflight, preflight.config, state, workers
        self._checkpoints, self._recorder, self._folder = checkpoints, recorder, folder
        self._experience = Experience(self._config, preflight.inputs, workers, pool)
        self._updater = Updater(self._config, workers, preflight.total_steps)
        self._health = HealthCheck()

    def run(self, stop: StopRequest, watch: DriverWatch) -> None:
        trainer, state, validates = self._config.trainer, self._state, bool(self._preflight.inputs.val)
        self._workers.step = self._folder.step = state.step
        if validates and (trainer.val_only or (trainer.val_before_train and state.step == 0)):
            self._recorder.metrics(state.step, metrics := self._validate())
            self._check_best_metric(metrics)
        elif state.validation_pending:
            self._recorder.metrics(state.step, self._validate_step(StepMetrics(), watch), merge=True)
        stop.can_save = True
        while not (trainer.val_only or is_finished(self._preflight, state)):
            self._workers.step = self._folder.step = state.step + 1
            watch.at_step(state.step + 1)
            batch, metrics = train_step(self._config, state, self._workers, self._experience, self._updater)
            state.validation_pending = validates and self._is_due(trainer.test_freq)
            if stop.signal_number or self._is_due(trainer.save_freq):  # It comes first, because the rest can fail.
                self._save(metrics, watch)
            self._recorder.responses(state.step, batch, "train")
            self._health.observe(metrics)
            if state.validation_pending and not self._must_stop(stop):
                self._validate_step(metrics, watch)
            if stopping := self._must_stop(stop):
                self._save(metrics, watch)
            self._recorder.metrics(state.step, metrics)
            if stopping:
                raise StoppedError(stopping, f"Saved {self._checkpoints.last_saved}. Run the same command to resume.")

    def _must_stop(self, stop: StopRequest) -> int | None:
        return None if is_finished(self._preflight, self._state) else stop.signal_number

    def _save(self, metrics: StepMetrics, watch: DriverWatch) -> None:
        with metrics.timed("save_checkpoint"), watch.slow():
            self._checkpoints.save(self._workers, self._state, metrics)

    def _is_due(self, frequency: int) -> bool:
        return frequency > 0 and (self._state.step % frequency == 0 or is_finished(self._preflight, self._state))

    def _validate(self) -> dict[str, float]:
        batch = self._experience.validate(self._state.step)
        self._recorder.responses(self._state.step, batch, "val")
        return validation_metrics(batch, self._config.actor_rollout_ref.rollout.val_kwargs.n)

    def _validate_step(self, metrics: StepMetrics, watch: DriverWatch) -> StepMetrics:
        with metrics.timed("testing"):
            metrics.update(found := self._validate())
        try:
            self._check_best_metric(found)
        except ConfigError as error:
            self._save(metrics, watch)
            raise ConfigError(f"{error} Saved {self._checkpoints.last_saved}; mend the name to resume.") from None
        self._state.validation_pending = False
        if self._note_if_best(metrics) or self._checkpoints.has_saved(self._state.step):
            self._save(metrics, watch)
        return metrics

    def _check_best_metric(self, metrics: dict[str, float]) -> None:
        if (wanted := self._config.trainer.best_checkpoint_metric) and wanted not in metrics:
            raise ConfigError(f"trainer.best_checkpoint_metric={wanted} is none of: {', '.join(metrics)}.")

    def _note_if_best(self, metrics: StepMetrics) -> bool:
        trainer, state = self._config.trainer, self._state
        value = metrics.get(trainer.best_checkpoint_metric or "")
        sign = 1 if trainer.best_checkpoint_mode == "max" else -1
        if value is None or (state.best_value is not None and sign * value <= sign * state.best_value):
            return False
        state.best_step, state.best_value = state.step, value
        return True
