"""Mini-batches and their optimizer updates. Membership and loss weights are fixed before any split over ranks."""

import logging
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from verl_lite.algorithms.aggregation import SEQUENCE_LOSSES, loss_weights
from verl_lite.algorithms.schedules import learning_rate
from verl_lite.batch import Batch
from verl_lite.config.roles import ActorConfig, CriticConfig
from verl_lite.errors import DivergedError, Failure
from verl_lite.preflight.context import RunContext
from verl_lite.registry import BUILT_IN_LOSSES
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.correction import correct
from verl_lite.trainer.metrics import policy_metrics, update_metrics
from verl_lite.workers.actor import UpdateOptions
from verl_lite.workers.group import Models

log = logging.getLogger("verl_lite")
TOKENS = ("prefix", "prompt_ids", "response_ids")
CRITIC_COLUMNS = (*TOKENS, "loss_mask", "values", "returns")
WEIGHTS = ("loss_weight", "policy_weight")


class Updater:
    def __init__(self, context: RunContext, models: Models) -> None:
        self._config, self._models, self._total_steps = context.config, models, context.total_steps
        self._nonfinite_in_a_row: Counter[str] = Counter()
        correction = self._correction = context.config.algorithm.rollout_correction
        # In a step's only update, the log-probs are still the old ones, so they need no pass of their own.
        needed_first = context.config.algorithm.use_kl_in_reward or correction.compares_log_probs
        self.needs_old_log_probs = needed_first or correction.bypass_mode or context.plan.actor_updates > 1
        optional = {
            "old_log_probs": self.needs_old_log_probs,
            "ref_log_probs": context.config.actor_rollout_ref.actor.use_kl_loss,
        }
        self._actor_columns = [*TOKENS, "loss_mask", "advantages", *(name for name in optional if optional[name])]

    def update_critic(self, batch: Batch, step: int, metrics: StepMetrics) -> None:
        settings = self._config.critic
        lr, results = learning_rate(settings.optim, step - 1, self._total_steps), []
        for mini in self._mini_batches(batch.select(*CRITIC_COLUMNS, "position"), settings, step):
            weights = loss_weights(mini["tokens"], settings.loss_agg_mode, self._config.data.max_response_length)
            mini = mini.with_columns(loss_weight=weights.astype(np.float32))
            result = metrics.measure("update_critic", self._models.critic.update, mini, lr)
            self._check_gradient("critic", result, metrics)
            results.append(update_metrics(result, mini))
        metrics.average("critic", results, lr=lr)

    def update_actor(self, batch: Batch, step: int, metrics: StepMetrics) -> None:
        settings = self._config.actor_rollout_ref.actor
        # As in verl, the actor's schedule starts with its first update.
        steps_done = step - max(self._config.trainer.critic_warmup, 1)
        lr, results = learning_rate(settings.optim, steps_done, self._total_steps), []
        seconds_at_peak, correction, corrections = 0.0, self._correction, []
        sent = [*self._actor_columns, *WEIGHTS, *["importance_weights"] * correction.compares_log_probs]
        batch = batch.select(*self._actor_columns, "position", "rollout_log_probs")
        if correction.compares_log_probs and not correction.bypass_mode:
            batch, found = correct(batch, batch["old_log_probs"], correction)
            corrections.append(found)
        for number, mini in enumerate(self._mini_batches(batch, settings, step)):
            if correction.compares_log_probs and correction.bypass_mode:
                # A pass of its own keeps the weights' mean over the whole mini-batch, however that is split.
                now = metrics.measure("old_log_prob", self._models.actor.compute_log_prob, mini.select(*TOKENS))
                mini, found = correct(mini, now["log_probs"], correction)
                corrections.append(found)
            useful = self._with_a_gradient(self._weighted(mini, settings), settings)
            is_first_pass = number == 0 and (correction.bypass_mode or not self.needs_old_log_probs)
            options = UpdateOptions(self.needs_old_log_probs, correction.compares_log_probs, is_first_pass)
            result = metrics.measure("update_actor", self._models.actor.update, useful.select(*sent), lr, options)
            self._check_gradient("actor", result, metrics)
            results.append(update_metrics(result, useful) | {"skipped_responses": 1 - len(useful) / len(mini)})
            seconds_at_peak += result.meta["seconds_at_peak"]
            if is_first_pass:
                metrics.update(policy_metrics(result, useful))
        if corrections:
            metrics.average("rollout_corr", corrections)
        metrics["perf/mfu/actor"] = seconds_at_peak / metrics["timing_s/update_actor"]
        metrics.average("actor", results, lr=lr, **({"kl_coef": settings.kl_loss_coef} if settings.use_kl_loss else {}))

    def _mini_batches(self, batch: Batch, settings: ActorConfig | CriticConfig, step: int) -> Iterator[Batch]:
        prompts, size = self._config.data.train_batch_size, settings.ppo_mini_batch_size
        batch = batch.with_columns(tokens=np.array([np.count_nonzero(row) for row in batch["loss_mask"]]))
        for epoch in range(settings.ppo_epochs):
            random = np.random.default_rng([self._config.trainer.seed, step, epoch])
            place = random.permutation(prompts) if settings.shuffle else np.arange(prompts)
            for index in range(prompts // size):
                if len(rows := np.flatnonzero(place[batch["position"]] // size == index)):
                    yield batch.take(rows)

    def _weighted(self, mini: Batch, settings: ActorConfig) -> Batch:
        length = settings.loss_scale_factor or self._config.data.max_response_length
        policy_weight = loss_weight = loss_weights(mini["tokens"], settings.loss_agg_mode, length)
        if settings.policy_loss.loss_mode in SEQUENCE_LOSSES:
            policy_weight = loss_weights(mini["tokens"], "seq-mean-token-mean", length)
        return mini.with_columns(
            loss_weight=loss_weight.astype(np.float32), policy_weight=policy_weight.astype(np.float32)
        )

    @staticmethod
    def _with_a_gradient(mini: Batch, settings: ActorConfig) -> Batch:
        """A built-in loss is zero where the advantage is. One row always stays, so that the optimizer still steps."""
        if settings.use_kl_loss or settings.entropy_coeff or settings.policy_loss.loss_mode not in BUILT_IN_LOSSES:
            return mini
        return mini.take([row for row, advantages in enumerate(mini["advantages"]) if advantages.any()] or [0])

    def _check_gradient(self, role: str, result: Batch, metrics: StepMetrics) -> None:
        skipped = not math.isfinite(result.meta["grad_norm"])
        metrics.add(f"{role}/skipped_updates", skipped)
        in_a_row = self._nonfinite_in_a_row[role] = self._nonfinite_in_a_row[role] + 1 if skipped else 0
        if in_a_row >= self._config.watchdog.max_nonfinite_updates:
            message = (
                f"The {role}'s gradient was not finite in {in_a_row} updates in a row. None of them was applied. "
                "Lower the learning rate, or look for extreme rewards."
            )
            raise DivergedError(Failure("diverged", message, method=f"{role}.update"))
        if skipped:
            log.warning(f"The {role}'s gradient is not finite, so every rank skipped this update.")
