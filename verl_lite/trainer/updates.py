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
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.errors import DivergedError, Failure
from verl_lite.registry import BUILT_IN_LOSSES
from verl_lite.trainer.metrics import StepMetrics, policy_metrics, update_metrics

log = logging.getLogger("verl_lite")
TOKENS = ("group", "prompt_ids", "response_ids")
ACTOR_COLUMNS = (*TOKENS, "loss_mask", "advantages", "old_log_probs", "importance_weights")
CRITIC_COLUMNS = (*TOKENS, "loss_mask", "values", "returns")
WEIGHTS = ("loss_weight", "policy_weight")


class Updater:
    def __init__(self, config: Config, workers: RayWorkerGroup, total_steps: int) -> None:
        self._config, self._workers, self._total_steps = config, workers, total_steps
        self._nonfinite_in_a_row: Counter[str] = Counter()

    def update_critic(self, batch: Batch, step: int, metrics: StepMetrics) -> None:
        settings = self._config.critic
        lr, results = learning_rate(settings.optim, step - 1, self._total_steps), []
        for mini in self._mini_batches(batch.select(*CRITIC_COLUMNS), settings, step):
            weights = loss_weights(mini["tokens"], settings.loss_agg_mode, self._config.data.max_response_length)
            mini = mini.with_columns(loss_weight=weights.astype(np.float32))
            results.append(update_metrics(self._update("critic", mini, lr, metrics), mini))
        metrics.average("critic", results, lr=lr)

    def update_actor(self, batch: Batch, step: int, metrics: StepMetrics) -> None:
        settings = self._config.actor_rollout_ref.actor
        # As in verl, the actor's schedule starts with its first update.
        steps_done = step - max(self._config.trainer.critic_warmup, 1)
        lr, results = learning_rate(settings.optim, steps_done, self._total_steps), []
        seconds_at_peak = 0.0
        columns = (*ACTOR_COLUMNS, "ref_log_probs") if settings.use_kl_loss else ACTOR_COLUMNS
        for mini in self._mini_batches(batch.select(*columns, "rollout_log_probs"), settings, step):
            useful = self._with_a_gradient(self._weighted(mini, settings), settings)
            result = self._update("actor", useful.select(*columns, *WEIGHTS), lr, metrics)
            results.append(update_metrics(result, useful) | {"skipped_responses": 1 - len(useful) / len(mini)})
            seconds_at_peak += result.meta["seconds_at_peak"]
            if "log_probs" in result:
                metrics.update(policy_metrics(result, useful))
        metrics["perf/mfu/actor"] = seconds_at_peak / metrics["timing_s/update_actor"]
        metrics.average("actor", results, lr=lr, **({"kl_coef": settings.kl_loss_coef} if settings.use_kl_loss else {}))

    def _mini_batches(self, batch: Batch, settings: ActorConfig | CriticConfig, step: int) -> Iterator[Batch]:
        prompts, size = self._config.data.train_batch_size, settings.ppo_mini_batch_size
        batch = batch.with_columns(tokens=np.array([np.count_nonzero(row) for row in batch["loss_mask"]]))
        for epoch in range(settings.ppo_epochs):
            random = np.random.default_rng([self._config.trainer.seed, step, epoch])
            place = random.permutation(prompts) if settings.shuffle else np.arange(prompts)
            for index in range(prompts // size):
                if len(rows := np.flatnonzero(place[batch["group"]] // size == index)):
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

    def _update(self, role: str, mini: Batch, lr: float, metrics: StepMetrics) -> Batch:
        result = metrics.measure(f"update_{role}", self._workers[role].update, mini, lr)
        skipped = not math.isfinite(result.meta["grad_norm"])
        metrics[f"{role}/skipped_updates"] = metrics.get(f"{role}/skipped_updates", 0) + skipped
        in_a_row = self._nonfinite_in_a_row[role] = self._nonfinite_in_a_row[role] + 1 if skipped else 0
        if in_a_row >= self._config.watchdog.max_nonfinite_updates:
            message = (
                f"The {role}'s gradient was not finite in {in_a_row} updates in a row. None of them was applied. "
                "Lower the learning rate, or look for extreme rewards."
            )
            raise DivergedError(Failure("diverged", message, method=f"{role}.update"))
        if skipped:
            log.warning(f"The {role}'s gradient is not finite, so every rank skipped this update.")
        return result
