"""The training loop: steps, with their saves and validations."""

import logging
from typing import Protocol

from verl_lite.controller.watchdog.driver import DriverWatch
from verl_lite.episodes.collector import OutOfPromptsError
from verl_lite.episodes.episode import Group
from verl_lite.errors import ConfigError, Failure, RewardError, StoppedError
from verl_lite.run.checkpoints import Checkpoints
from verl_lite.run.context import RunContext
from verl_lite.run.state import TrainState
from verl_lite.run.stopping import StopRequest
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.deployment import Deployment
from verl_lite.trainer.health import HealthCheck
from verl_lite.trainer.profiling import profiled
from verl_lite.trainer.recorder import Recorder
from verl_lite.trainer.validation import SKIPPED

log = logging.getLogger("verl_lite")


def is_finished(context: RunContext, state: TrainState) -> bool:
    """Prompts that are replaced use up the epochs in fewer steps than planned."""
    batch = context.plan.prompts
    has_prompts = state.prompts.can_fill(batch, context.config.data.gen_batch_size or batch)
    return state.step >= context.total_steps or not has_prompts


class Steps(Protocol):
    """What the loop repeats: `RlSteps`, or supervised fine-tuning's. The groups are for samples and dumps."""

    def train(self, state: TrainState) -> tuple[list[Group], StepMetrics]: ...

    def validate(self, step: int) -> tuple[list[Group], dict[str, float]]: ...


class TrainingLoop:
    def __init__(
        self,
        context: RunContext,
        state: TrainState,
        deployment: Deployment,
        steps: Steps,
        checkpoints: Checkpoints,
        recorder: Recorder,
        stop: StopRequest,
        watch: DriverWatch,
    ) -> None:
        self._context = context
        self._config = context.config
        self._state = state
        self._deployment = deployment
        self._models = deployment.models
        self._steps = steps
        self._checkpoints = checkpoints
        self._recorder = recorder
        self._stop = stop
        self._watch = watch
        self._health = HealthCheck()

    def run(self) -> None:
        self._validate_before_training()
        if self._config.trainer.val_only:
            return
        self._stop.can_save = True
        while not self._is_finished():
            step = self._state.step + 1
            self._deployment.at_step(step)
            self._watch.at_step(step)
            try:
                with profiled(self._config, self._models.group, step):
                    groups, metrics = self._steps.train(self._state)
            except OutOfPromptsError:
                self._end_at_the_step_before()
                break
            self._after_step(groups, metrics)
        if self._state.step < self._context.total_steps:
            log.warning(self._why_it_is_short())

    def _validate_before_training(self) -> None:
        trainer = self._config.trainer
        step = self._state.step
        self._deployment.at_step(step)
        if self._context.inputs.val and (trainer.val_only or (trainer.val_before_train and step == 0)):
            metrics = self._validate()
            self._recorder.metrics(step, metrics)
            self._check_best_metric(metrics)
        elif self._state.validation_pending:  # The run ended between this step's save and its validation.
            self._recorder.metrics(step, self._validate_step(StepMetrics()), merge=True)

    def _after_step(self, groups: list[Group], metrics: StepMetrics) -> None:
        state = self._state
        state.validation_pending = bool(self._context.inputs.val) and self._is_due(self._context.test_freq)
        if self._stop.signal_number or self._is_due_for_a_save():  # The save comes first, because the rest can fail.
            self._save(metrics)
        if groups:
            self._recorder.episodes(state.step, groups, "train")
            self._health.observe(metrics, self._is_finished())
        if state.validation_pending and not self._stopping_signal():
            self._validate_step(metrics)

        signal_number = self._stopping_signal()
        if signal_number:
            self._save(metrics)
        self._recorder.metrics(state.step, metrics)
        if signal_number:
            raise StoppedError(signal_number, f"Saved {self._checkpoints.last_saved}. Run the same command to resume.")

    def _end_at_the_step_before(self) -> None:
        """The step before turns out to have been the last, so it gets the save and the validation of a last step."""
        state = self._state
        if state.step == 0:
            raise RewardError(Failure("reward", self._why_it_is_short()))
        self._deployment.at_step(state.step)
        frequency = self._config.trainer.test_freq
        state.validation_pending = bool(self._context.inputs.val) and frequency > 0 and state.step % frequency > 0
        metrics = StepMetrics(self._recorder.last_metrics)
        metrics.pop("step", None)
        if self._is_due_for_a_save() or self._checkpoints.has_saved(state.step):
            self._save(metrics)
        if state.validation_pending:
            self._recorder.metrics(state.step, self._validate_step(StepMetrics()), merge=True)

    def _why_it_is_short(self) -> str:
        config = self._config
        causes = {
            "filtered (train/filtered_prompts)": config.algorithm.filter_groups.enable,
            "dropped as too stale (training/off_policy/dropped_prompts)": self._context.plan.rollout.drops_stale_groups,
            "skipped (train/replaced_prompts)": config.reward.on_error == "skip" or self._context.inputs.has_agent,
        }
        cause = " or ".join(name for name, applies in causes.items() if applies) or "used in steps of another size"
        return (
            f"The run ends after step {self._state.step} of {self._context.total_steps}, because the prompts of "
            f"trainer.total_epochs={config.trainer.total_epochs} are used up: some were {cause}. "
            "To train on, raise that key or set trainer.total_training_steps."
        )

    def _is_finished(self) -> bool:
        return is_finished(self._context, self._state)

    def _stopping_signal(self) -> int | None:
        """After the last step, a signal has nothing left to stop."""
        return None if self._is_finished() else self._stop.signal_number

    def _save(self, metrics: StepMetrics) -> None:
        self._state.is_last = self._is_finished()
        with metrics.timed("save_checkpoint"), self._watch.slow(), self._models.group.undisturbed():
            self._checkpoints.save(self._models, self._state, metrics)

    def _is_due_for_a_save(self) -> bool:
        trainer = self._config.trainer
        return self._is_due(self._context.save_freq) or (trainer.save_last and self._is_finished())

    def _is_due(self, frequency: int) -> bool:
        return frequency > 0 and (self._state.step % frequency == 0 or self._is_finished())

    def _validate(self) -> dict[str, float]:
        groups, metrics = self._steps.validate(self._state.step)
        if groups:
            self._recorder.episodes(self._state.step, groups, "val")
        if SKIPPED in metrics:
            log.warning(
                f"This validation's scores leave out {metrics[SKIPPED]:.0%} of its episodes, which were skipped."
            )
        return metrics

    def _validate_step(self, metrics: StepMetrics) -> StepMetrics:
        with metrics.timed("testing"):
            found = self._validate()
        metrics.update(found)
        try:
            self._check_best_metric(found)
        except ConfigError as error:
            self._save(metrics)
            raise ConfigError(f"{error} Saved {self._checkpoints.last_saved}; mend the name to resume.") from None
        self._state.validation_pending = False
        if self._note_if_best(metrics) or self._checkpoints.has_saved(self._state.step):
            self._save(metrics)
        return metrics

    def _check_best_metric(self, metrics: dict[str, float]) -> None:
        wanted = self._config.trainer.best_checkpoint_metric
        if wanted and wanted not in metrics:
            raise ConfigError(f"trainer.best_checkpoint_metric={wanted} is none of: {', '.join(metrics)}.")

    def _note_if_best(self, metrics: StepMetrics) -> bool:
        trainer = self._config.trainer
        state = self._state
        value = metrics.get(trainer.best_checkpoint_metric or "")
        if metrics.get(SKIPPED, 0) > trainer.max_skipped_share:  # The few that are left may be the easy ones.
            return False
        sign = 1 if trainer.best_checkpoint_mode == "max" else -1
        if value is None or (state.best_value is not None and sign * value <= sign * state.best_value):
            return False
        state.best_step = state.step
        state.best_value = value
        return True
