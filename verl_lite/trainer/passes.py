"""The forward passes that come before a step's updates. Each adds per-token columns to the batch."""

import numpy as np

from verl_lite.algorithms.covariance import COVARIANCE_LOSSES
from verl_lite.algorithms.policy_statistics import policy_metrics
from verl_lite.batch import Batch
from verl_lite.config.schema import Config
from verl_lite.episodes.collate import MODEL_INPUTS
from verl_lite.episodes.episode import Episode
from verl_lite.preflight.teachers import teacher_of
from verl_lite.rollout.interface import LOG_PROBS
from verl_lite.run.context import RunContext
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.workers.group import Models


def run_passes(
    episodes: list[Episode], batch: Batch, context: RunContext, models: Models, trains_actor: bool, metrics: StepMetrics
) -> Batch:
    config = context.config
    # While only the critic trains, no update of the actor gives the entropy, so a pass does.
    if has_log_prob_pass(context) or not trains_actor:
        inputs = batch.select(*MODEL_INPUTS, LOG_PROBS)
        old = metrics.measure("old_log_prob", models.actor.compute_log_prob, inputs)
        batch = batch.with_columns(old_log_probs=old["log_probs"], entropy=old["entropy"])
        metrics.update(policy_metrics(old["policy_statistics"], batch["tokens"].sum()))
    if config.algorithm.rollout_correction.bypass_mode:
        batch = batch.with_columns(old_log_probs=batch[LOG_PROBS])

    if config.uses_reference:
        for_the_penalty = ("old_log_probs",) if config.algorithm.use_kl_in_reward else ()
        inputs = batch.select(*MODEL_INPUTS, *for_the_penalty)
        batch = batch.with_columns(**metrics.measure("ref", models.reference.compute_log_prob, inputs).columns)
    if config.distillation.enabled:
        teachers = np.array([teacher_of(config.distillation, episode.prompt) for episode in episodes])
        batch = _with_teachers(batch, teachers[batch["episode"]], models, metrics)
    if config.uses_critic:
        values = metrics.measure("values", models.critic.compute_values, batch.select(*MODEL_INPUTS))
        batch = batch.with_columns(values=values["values"])
    return batch


def has_log_prob_pass(context: RunContext) -> bool:
    """In a step's only update, the log-probs are still the old ones, so they often need no pass of their own."""
    algorithm = context.config.algorithm
    if algorithm.rollout_correction.bypass_mode:  # The rollout's log-probs serve as the old ones.
        return "entropy" in algorithm.extra_passes
    return (
        context.plan.actor_updates > 1
        or algorithm.use_kl_in_reward
        or algorithm.rollout_correction.compares_log_probs
        or chooses_tokens(context.config)
        or "entropy" in algorithm.extra_passes
        or "old_log_probs" in algorithm.extra_passes
    )


def chooses_tokens(config: Config) -> bool:
    """Whether the policy loss singles out tokens by their covariance."""
    loss_mode = config.actor_rollout_ref.actor.policy_loss.loss_mode
    return loss_mode in COVARIANCE_LOSSES and not config.algorithm.rollout_correction.reinforces


def _with_teachers(batch: Batch, teacher_of_row: np.ndarray, models: Models, metrics: StepMetrics) -> Batch:
    """Each row is read by its own teacher."""
    parts = []
    rows_of_parts = []
    for name in dict.fromkeys(teacher_of_row.tolist()):
        rows = np.flatnonzero(teacher_of_row == name).tolist()
        inputs = batch.select(*MODEL_INPUTS).take(rows)
        parts.append(metrics.measure("teacher", models.teachers.compute_log_prob, inputs, name))
        rows_of_parts.append(rows)
    found = Batch.reassemble(parts, rows_of_parts)
    return batch.with_columns(**{f"teacher_{name}": column for name, column in found.columns.items()})
