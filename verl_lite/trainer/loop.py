"""The training loop: steps, with their saves and validations."""

from verl_lite.controller.watchdog.driver import DriverWatch
from verl_lite.episodes.collector import Collector
from verl_lite.errors import ConfigError, StoppedError
from verl_lite.preflight.context import RunContext
from verl_lite.run.checkpoints import Checkpoints
from verl_lite.run.recorder import Recorder
from verl_lite.run.state import TrainState
from verl_lite.run.stopping import StopRequest
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.deployment import Deployment
from verl_lite.trainer.health import HealthCheck
from verl_lite.trainer.profiling import profiled
from verl_lite.trainer.step import train_step
from verl_lite.trainer.updates import Updater
from verl_lite.trainer.validation import validation_metrics


def is_finished(context: RunContext, state: TrainState) -> bool:
    trainer = context.config.trainer
    # Dynamic sampling uses up the epochs in fewer steps than planned.
    out_of_data = trainer.total_training_steps is None and state.prompts.has_used_up(trainer.total_epochs)
    return state.step >= context.total_steps or out_of_data


class TrainingLoop:
    def __init__(
        self,
        context: RunContext,
        state: TrainState,
        deployment: Deployment,
        collector: Collector,
        checkpoints: Checkpoints,
        recorder: Recorder,
    ) -> None:
        self._context, self._config, self._state = context, context.config, state
        self._deployment, self._models, self._collector = deployment, deployment.models, collector
        self._checkpoints, self._recorder = checkpoints, recorder
        self._updater = Updater(context, self._models)
        self._health = HealthCheck()

    def run(self, stop: StopRequest, watch: DriverWatch) -> None:
        trainer, state, validates = self._config.trainer, self._state, bool(self._context.inputs.val)
        self._deployment.at_step(state.step)
        if validates and (trainer.val_only or (trainer.val_before_train and state.step == 0)):
            self._recorder.metrics(state.step, metrics := self._validate())
            self._check_best_metric(metrics)
        elif state.validation_pending:
            self._recorder.metrics(state.step, self._validate_step(StepMetrics(), watch), merge=True)
        stop.can_save = True
        while not (trainer.val_only or is_finished(self._context, state)):
            self._deployment.at_step(state.step + 1)
            watch.at_step(state.step + 1)
            with profiled(self._config, self._models.group, state.step + 1):
                batch, metrics = train_step(self._context, state, self._models, self._collector, self._updater)
            state.validation_pending = validates and self._is_due(trainer.test_freq)
            if stop.signal_number or self._is_due(trainer.save_freq):  # It comes first, because the rest can fail.
                self._save(metrics, watch)
            self._recorder.responses(state.step, batch, "train")
            self._health.observe(metrics, is_finished(self._context, state))
            if state.validation_pending and not self._must_stop(stop):
                self._validate_step(metrics, watch)
            if stopping := self._must_stop(stop):
                self._save(metrics, watch)
            self._recorder.metrics(state.step, metrics)
            if stopping:
                raise StoppedError(stopping, f"Saved {self._checkpoints.last_saved}. Run the same command to resume.")

    def _must_stop(self, stop: StopRequest) -> int | None:
        return None if is_finished(self._context, self._state) else stop.signal_number

    def _save(self, metrics: StepMetrics, watch: DriverWatch) -> None:
        with metrics.timed("save_checkpoint"), watch.slow(), self._models.group.undisturbed():
            self._checkpoints.save(self._models, self._state, metrics)

    def _is_due(self, frequency: int) -> bool:
        return frequency > 0 and (self._state.step % frequency == 0 or is_finished(self._context, self._state))

    def _validate(self) -> dict[str, float]:
        batch = self._collector.validate(self._state.step)
        self._recorder.responses(self._state.step, batch, "val")
        return validation_metrics(batch, self._config)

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
