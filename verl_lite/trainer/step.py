"""One training step."""

from verl_lite.algorithms.kl import next_kl_coef
from verl_lite.episodes.collate import collate, keep_episodes
from verl_lite.episodes.collector import Collector
from verl_lite.episodes.episode import Group, episodes_of
from verl_lite.run.context import RunContext
from verl_lite.run.state import TrainState
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.advantages import add_advantages
from verl_lite.trainer.metrics import episode_metrics, pace_metrics, source_metrics, staleness_metrics
from verl_lite.trainer.passes import run_passes
from verl_lite.trainer.updates import Updater
from verl_lite.trainer.validation import validation_metrics
from verl_lite.workers.group import Models


class RlSteps:
    def __init__(self, context: RunContext, models: Models, collector: Collector) -> None:
        self._context = context
        self._models = models
        self._collector = collector
        self._updater = Updater(context, models)

    def train(self, state: TrainState) -> tuple[list[Group], StepMetrics]:
        return train_step(self._context, state, self._models, self._collector, self._updater)

    def validate(self, step: int) -> tuple[list[Group], dict[str, float]]:
        groups = self._collector.validate(step)
        return groups, validation_metrics(groups, self._context.config)


def train_step(
    context: RunContext, state: TrainState, models: Models, collector: Collector, updater: Updater
) -> tuple[list[Group], StepMetrics]:
    config = context.config
    step = state.step + 1
    trains_actor = step >= config.trainer.critic_warmup
    metrics = StepMetrics()

    with metrics.timed("step"):
        groups = collector.take(step, metrics)
        batch = collate(groups)

        # The reward function may still be at work in its own processes during these passes.
        batch = run_passes(episodes_of(groups), batch, context, models, trains_actor, metrics)
        has_score = collector.score(groups, metrics)
        batch = keep_episodes(batch, has_score)
        episodes = episodes_of(groups)

        with metrics.timed("adv"):
            batch = add_advantages(groups, batch, context, state, models, metrics)
        if config.algorithm.use_kl_in_reward:
            measured_kl = metrics["actor/reward_kl_penalty"]
            state.kl_coef = next_kl_coef(state.kl_coef, measured_kl, len(episodes), config.algorithm.kl_ctrl)

        if config.uses_critic:
            updater.update_critic(batch, step, metrics)
        if trains_actor:
            updater.update_actor(batch, step, metrics)
        metrics.update(episode_metrics(episodes, config) | source_metrics(groups, config))

    state.step = step
    metrics["training/global_step"] = step
    metrics["training/epoch"] = max(group.queued.epoch for group in groups)
    metrics.update(pace_metrics(metrics, collector.take_usage(), config))
    if config.trainer.v1.is_async:
        metrics.update(staleness_metrics(episodes, step))
    return groups, metrics
