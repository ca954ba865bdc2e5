"""A step's optimizer updates, one for each mini-batch."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from verl_lite.algorithms.advantage_columns import per_token
from verl_lite.algorithms.aggregation import SEQUENCE_LOSSES
from verl_lite.algorithms.covariance import choose_tokens
from verl_lite.algorithms.policy_statistics import policy_metrics
from verl_lite.algorithms.schedules import learning_rate
from verl_lite.batch import Batch, Ragged
from verl_lite.config.roles import FsdpConfig
from verl_lite.episodes.collate import MODEL_INPUTS
from verl_lite.errors import DivergedError, Failure
from verl_lite.registry import is_built_in, needs_of, policy_losses
from verl_lite.rollout.interface import LOG_PROBS
from verl_lite.run.context import RunContext
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.correction import correct
from verl_lite.trainer.metrics import update_metrics
from verl_lite.trainer.mini_batches import mini_batches, token_weights
from verl_lite.trainer.passes import chooses_tokens, has_log_prob_pass
from verl_lite.workers.actor_loss import LOSS_INPUT
from verl_lite.workers.group import Models
from verl_lite.workers.role import TrainedRole

log = logging.getLogger("verl_lite")
CRITIC_COLUMNS = (*MODEL_INPUTS, "values", "returns", "loss_weight")
ACTOR_COLUMNS = (*MODEL_INPUTS, "advantages", "loss_weight", "policy_weight")
# The actor also gets those of these that the batch has.
OPTIONAL_ACTOR_COLUMNS = ("old_log_probs", "importance_weights", "chosen", "teacher_log_probs", "teacher_top_ids")


class Updater:
    def __init__(self, context: RunContext, models: Models) -> None:
        self._context = context
        self._config = context.config
        self._models = models
        self._actor = context.config.actor_rollout_ref.actor
        self._policy_loss = policy_losses[self._actor.policy_loss.loss_mode]
        self._nonfinite_in_a_row = Counter[str]()

    def update_critic(self, batch: Batch, step: int, metrics: StepMetrics) -> None:
        settings = self._config.critic
        lr = learning_rate(settings.optim, step - 1, self._context.total_steps)
        found = []
        with _weights_held(self._models.critic, settings.fsdp):
            for mini in mini_batches(batch, self._config, settings, step):
                weights = token_weights(mini, settings.loss_agg_mode, self._config.data.max_response_length)
                inputs = mini.with_columns(loss_weight=weights).select(*CRITIC_COLUMNS)
                result = metrics.measure("update_critic", self._models.critic.update, inputs, lr)
                self.check_gradient("critic", result, metrics)
                found.append(update_metrics(result, mini))
        metrics.average("critic", found, lr=lr)

    def update_actor(self, batch: Batch, step: int, metrics: StepMetrics) -> None:
        # As in verl, the actor's schedule starts with its first update.
        steps_done = step - max(self._config.trainer.critic_warmup, 1)
        lr = learning_rate(self._actor.optim, steps_done, self._context.total_steps)
        found = []
        seconds_at_peak = 0.0
        with _weights_held(self._models.actor, self._actor.fsdp_config):
            for number, mini in enumerate(self._corrected_mini_batches(batch, step, metrics)):
                if chooses_tokens(self._config):
                    mini = self._with_chosen_tokens(mini, step, number, metrics)
                trained, skipped = self._split_by_gradient(self._with_weights(mini))

                if number == 0 and not has_log_prob_pass(self._context):
                    result = self._update_and_measure_policy(trained, skipped, lr, metrics)
                else:
                    result = metrics.measure("update_actor", self._models.actor.update, self._inputs(trained), lr)
                self.check_gradient("actor", result, metrics)

                skipped_share = 1 - len(np.unique(trained["episode"])) / len(np.unique(mini["episode"]))
                found.append(update_metrics(result, trained) | {"skipped_responses": skipped_share})
                seconds_at_peak += result.meta["seconds_at_peak"]
        metrics["perf/mfu/actor"] = seconds_at_peak / metrics["timing_s/update_actor"]
        metrics.average("actor", found, lr=lr)
        if self._actor.use_kl_loss:
            metrics["actor/kl_coef"] = self._actor.kl_loss_coef

    def _inputs(self, mini: Batch, *more: str) -> Batch:
        """Only the columns that the loss reads are sent."""
        names = [*ACTOR_COLUMNS, *more]
        names += [name for name in mini.columns if name in OPTIONAL_ACTOR_COLUMNS or name.startswith(LOSS_INPUT)]
        if self._actor.use_kl_loss or "ref_log_probs" in needs_of(self._policy_loss):
            names.append("ref_log_probs")
        return mini.select(*names)

    def _corrected_mini_batches(self, batch: Batch, step: int, metrics: StepMetrics) -> Iterator[Batch]:
        """The actor's mini-batches, with `algorithm.rollout_correction` applied."""
        settings = self._config.algorithm.rollout_correction
        corrections = []
        if settings.compares_log_probs and not settings.bypass_mode:
            batch, found = correct(batch, batch["old_log_probs"], settings)
            corrections.append(found)
        for mini in mini_batches(batch, self._config, self._actor, step):
            if settings.compares_log_probs and settings.bypass_mode:
                mini, found = correct(mini, self._present_log_probs(mini, metrics), settings)
                corrections.append(found)
            yield mini
        if corrections:
            metrics.average("rollout_corr", corrections)

    def _with_chosen_tokens(self, mini: Batch, step: int, number: int, metrics: StepMetrics) -> Batch:
        mask = mini["loss_mask"]
        old = mini["old_log_probs"]
        old_are_present = number == 0 and not self._config.algorithm.rollout_correction.bypass_mode
        present = old if old_are_present else self._present_log_probs(mini, metrics)
        chosen = choose_tokens(
            log_probs=present.where(mask).values,
            old_log_probs=old.where(mask).values,
            advantages=per_token(mini["advantages"], mask).where(mask).values,
            config=self._actor,
            rng=np.random.default_rng([self._config.trainer.seed, step, number]),
        )
        return mini.with_columns(chosen=mask.filled_with(chosen))

    def _present_log_probs(self, mini: Batch, metrics: StepMetrics) -> Ragged:
        """A pass of their own lets the driver see the whole mini-batch, so the result does not depend on the split."""
        outputs = metrics.measure("old_log_prob", self._models.actor.compute_log_prob, mini.select(*MODEL_INPUTS))
        return outputs["log_probs"]

    def _with_weights(self, mini: Batch) -> Batch:
        """`policy_weight` is for the policy's term, and `loss_weight` for all others."""
        length = self._actor.loss_scale_factor or self._config.data.max_response_length
        loss_weight = token_weights(mini, self._actor.loss_agg_mode, length)
        policy_weight = loss_weight
        if self._actor.policy_loss.loss_mode in SEQUENCE_LOSSES:
            policy_weight = token_weights(mini, "seq-mean-token-mean", length)
        return mini.with_columns(loss_weight=loss_weight, policy_weight=policy_weight)

    def _split_by_gradient(self, mini: Batch) -> tuple[Batch, Batch]:
        """The rows to train on, and those that would add nothing, because their advantage is 0."""
        actor = self._actor
        has_other_terms = actor.use_kl_loss or actor.entropy_coeff or actor.router_aux_loss_coef
        has_other_terms = has_other_terms or self._config.distillation.enabled or chooses_tokens(self._config)
        if has_other_terms or not is_built_in(self._policy_loss):
            return mini, mini.take([])
        advantages = mini["advantages"]
        is_useful = np.array([row.any() for row in advantages]) if isinstance(advantages, Ragged) else advantages != 0
        if not is_useful.any():
            is_useful[0] = True  # One row stays, so that the optimizer still steps.
        return mini.take(np.flatnonzero(is_useful)), mini.take(np.flatnonzero(~is_useful))

    def _update_and_measure_policy(self, trained: Batch, skipped: Batch, lr: float, metrics: StepMetrics) -> Batch:
        """Where no pass has measured the entropy and the gap to the rollout, the step's first update does."""
        entropy_of_skipped = self._entropy_sum(skipped, metrics) if len(skipped) else 0.0
        result = metrics.measure("update_actor", self._models.actor.update, self._inputs(trained, LOG_PROBS), lr)
        records = result.columns.pop("policy_statistics")
        metrics.update(policy_metrics(records, trained["tokens"].sum()))
        # Skipped groups agree on their answer, which is where a collapse of entropy shows first.
        entropy = records["entropy"].sum() + entropy_of_skipped
        metrics["actor/entropy"] = float(entropy / (trained["tokens"].sum() + skipped["tokens"].sum()))
        return result

    def _entropy_sum(self, rows: Batch, metrics: StepMetrics) -> float:
        """Minus a sampled token's log-prob has the entropy as its mean, so only truncated sampling needs a pass."""
        rollout = self._config.actor_rollout_ref.rollout
        if rollout.greedy or rollout.truncates:
            inputs = rows.select(*MODEL_INPUTS, LOG_PROBS)
            outputs = metrics.measure("old_log_prob", self._models.actor.compute_log_prob, inputs)
            return float(outputs["policy_statistics"]["entropy"].sum())
        return -float(rows[LOG_PROBS].row_sums().sum())

    def check_gradient(self, role: str, result: Batch, metrics: StepMetrics) -> None:
        was_skipped = not math.isfinite(result.meta["grad_norm"])
        metrics.add(f"{role}/skipped_updates", was_skipped)
        if not was_skipped:
            self._nonfinite_in_a_row[role] = 0
            return
        self._nonfinite_in_a_row[role] += 1
        in_a_row = self._nonfinite_in_a_row[role]
        if in_a_row >= self._config.watchdog.max_nonfinite_updates:
            message = (
                f"The {role}'s gradient was not finite in {in_a_row} updates in a row. None of them was applied. "
                "Lower the learning rate, or look for extreme rewards."
            )
            raise DivergedError(Failure("diverged", message, method=f"{role}.update"))
        log.warning(f"The {role}'s gradient is not finite, so every rank skipped this update.")


@contextmanager
def _weights_held(role: TrainedRole, fsdp: FsdpConfig) -> Iterator[None]:
    """Offloaded weights come to the device once for all the mini-batches of a step."""
    if fsdp.param_offload:
        role.hold_weights(True)
    yield
    if fsdp.param_offload:
        role.hold_weights(False)
