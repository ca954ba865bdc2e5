"""Mini-batches and their optimizer updates. Membership and loss weights are fixed before any split over ranks."""

import logging
import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from verl_lite.algorithms.aggregation import SEQUENCE_LOSSES, loss_weights
from verl_lite.algorithms.covariance import COVARIANCE_LOSSES, choose_tokens
from verl_lite.algorithms.schedules import learning_rate
from verl_lite.batch import Batch
from verl_lite.config.distillation import TOP_K
from verl_lite.config.roles import ActorConfig, CriticConfig
from verl_lite.errors import DivergedError, Failure
from verl_lite.preflight.context import RunContext
from verl_lite.registry import TOKEN_INPUTS, is_built_in, needs_of, policy_losses
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.correction import correct
from verl_lite.trainer.metrics import policy_metrics, update_metrics
from verl_lite.trainer.named_inputs import numeric_input
from verl_lite.workers.actor import ROW_INPUT, UpdateOptions
from verl_lite.workers.group import Models

log = logging.getLogger("verl_lite")
TOKENS = ("prefix", "prompt_ids", "response_ids")
CRITIC_COLUMNS = (*TOKENS, "loss_mask", "values", "returns")
WEIGHTS = ("loss_weight", "policy_weight")


class Updater:
    def __init__(self, context: RunContext, models: Models) -> None:
        self._config, self._models, self._total_steps = context.config, models, context.total_steps
        self._context = context
        self._nonfinite_in_a_row: Counter[str] = Counter()
        config, actor = context.config, context.config.actor_rollout_ref.actor
        correction = self._correction = config.algorithm.rollout_correction
        needs = needs_of(loss := policy_losses[actor.policy_loss.loss_mode])
        self._loss_is_ours = is_built_in(loss)
        self._row_inputs = [name for name in needs if name not in TOKEN_INPUTS]
        self._chooses_tokens = (
            actor.policy_loss.loss_mode in COVARIANCE_LOSSES and self._loss_is_ours and not correction.reinforces
        )
        # In a step's only update, the log-probs are still the old ones, so they need no pass of their own.
        asked = {"entropy", "old_log_probs"} & set(config.algorithm.extra_passes)
        needed_first = (
            config.algorithm.use_kl_in_reward or correction.compares_log_probs or self._chooses_tokens or asked
        )
        self._has_old_log_probs = bool(needed_first) or correction.bypass_mode or context.plan.actor_updates > 1
        self.needs_a_pass = "entropy" in asked if correction.bypass_mode else self._has_old_log_probs
        optional = {
            "old_log_probs": self._has_old_log_probs,
            "ref_log_probs": actor.use_kl_loss or "ref_log_probs" in needs,
            "teacher_log_probs": config.distillation.enabled,
            "teacher_top_ids": config.distillation.enabled and config.distillation.distillation_loss.loss_mode == TOP_K,
        }
        self._actor_columns = [*TOKENS, "loss_mask", "advantages", *(name for name in optional if optional[name])]
        self._actor_columns += [ROW_INPUT + name for name in self._row_inputs]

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
        sent += ["chosen"] * self._chooses_tokens
        batch = batch.with_columns(
            **{ROW_INPUT + name: numeric_input(self._context, step, batch, name) for name in self._row_inputs}
        )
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
            if self._chooses_tokens:
                mini = self._with_chosen_tokens(mini, step, number, metrics)
            useful = self._with_a_gradient(self._weighted(mini, settings), settings)
            is_first_pass = number == 0 and not self.needs_a_pass
            options = UpdateOptions(self._has_old_log_probs, correction.compares_log_probs, is_first_pass)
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

    def _with_chosen_tokens(self, mini: Batch, step: int, number: int, metrics: StepMetrics) -> Batch:
        """The present log-probs take a pass of their own, so that the choice does not depend on the split."""
        mask, now = mini["loss_mask"], mini["old_log_probs"]
        if number or self._correction.bypass_mode:
            now = metrics.measure("old_log_prob", self._models.actor.compute_log_prob, mini.select(*TOKENS))[
                "log_probs"
            ]
        present, old, advantages = (one.where(mask).values for one in (now, mini["old_log_probs"], mini["advantages"]))
        rng, settings = (
            np.random.default_rng([self._config.trainer.seed, step, number]),
            self._config.actor_rollout_ref.actor,
        )
        return mini.with_columns(chosen=mask.filled_with(choose_tokens(present, old, advantages, settings, rng)))

    def _with_a_gradient(self, mini: Batch, settings: ActorConfig) -> Batch:
        """A built-in loss is zero where the advantage is. One row always stays, so that the optimizer still steps."""
        has_other_terms = settings.use_kl_loss or settings.entropy_coeff or settings.router_aux_loss_coef
        if has_other_terms or self._config.distillation.enabled or self._chooses_tokens or not self._loss_is_ours:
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
