"""One training step."""

from verl_lite.algorithms.kl import next_kl_coef
from verl_lite.batch import Batch
from verl_lite.episodes.collate import collate
from verl_lite.episodes.collector import Collector
from verl_lite.preflight.context import RunContext
from verl_lite.run.state import TrainState
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.advantages import add_advantages
from verl_lite.trainer.metrics import batch_metrics, pace_metrics, policy_metrics, staleness_metrics
from verl_lite.trainer.teachers import add_teacher_columns
from verl_lite.trainer.updates import TOKENS, Updater
from verl_lite.workers.group import Models


def train_step(
    context: RunContext, state: TrainState, models: Models, collector: Collector, updater: Updater
) -> tuple[Batch, StepMetrics]:
    config, algorithm, step, metrics = context.config, context.config.algorithm, state.step + 1, StepMetrics()
    trains_actor = step >= config.trainer.critic_warmup

    with metrics.timed("step"):
        groups = collector.take(step, metrics)
        batch = collate(groups)

        # The reward function may still be at work in its own processes during these passes.
        tokens = batch.select(*TOKENS)
        if updater.needs_a_pass or not trains_actor:
            old = metrics.measure("old_log_prob", models.actor.compute_log_prob, tokens)
            batch = batch.with_columns(old_log_probs=old["log_probs"], entropy=old["entropy"])
            metrics.update(policy_metrics(old, batch))
        if algorithm.rollout_correction.bypass_mode:
            batch = batch.with_columns(old_log_probs=batch["rollout_log_probs"])
        if config.uses_reference:
            reference = metrics.measure("ref", models.reference.compute_log_prob, tokens)
            batch = batch.with_columns(ref_log_probs=reference["log_probs"])
        if config.distillation.enabled:
            batch = add_teacher_columns(batch, config.distillation, models, metrics)
        if config.uses_critic:
            values = metrics.measure("values", models.critic.compute_values, tokens)
            batch = batch.with_columns(values=values["values"])
        batch = collector.add_scores(groups, batch, metrics)

        with metrics.timed("adv"):
            batch = add_advantages(batch, context, state, metrics)
        if algorithm.use_kl_in_reward:
            measured = metrics["actor/reward_kl_penalty"]
            state.kl_coef = next_kl_coef(state.kl_coef, measured, len(batch), algorithm.kl_ctrl)

        if config.uses_critic:
            updater.update_critic(batch, step, metrics)
        if trains_actor:
            updater.update_actor(batch, step, metrics)
        metrics.update(batch_metrics(batch, context))

    state.step = step
    collector.note_usage(metrics)
    metrics.update(pace_metrics(metrics, config, step, epoch=max(group.draw.epoch for group in groups)))
    if config.trainer.v1.is_async:
        metrics.update(staleness_metrics(batch, step))
    return batch, metrics
