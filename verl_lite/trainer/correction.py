"""Applies `algorithm.rollout_correction` to the actor's batch."""

import numpy as np

from verl_lite.algorithms.correction import accepted_tokens, importance_weights
from verl_lite.batch import Batch, Ragged
from verl_lite.config.off_policy import RolloutCorrectionConfig
from verl_lite.rollout.interface import LOG_PROBS
from verl_lite.trainer.inputs_by_name import sampled_by_episode


def correct(batch: Batch, log_probs: Ragged, config: RolloutCorrectionConfig) -> tuple[Batch, dict[str, float]]:
    """Compares the trainer's `log_probs` with the rollout's. Returns the batch with `importance_weights`, and metrics.

    A rule for whole sequences takes an episode as one. As in verl, a rejected token leaves the loss and its
    denominator, but in bypass mode only the policy's term.
    """
    mask = batch["loss_mask"]
    log_ratios = sampled_by_episode(batch, mask.like(log_probs.values - batch[LOG_PROBS].values))
    metrics = {}
    weights = np.ones(len(log_ratios.values), np.float32)
    if config.weights_the_loss:
        weights = importance_weights(log_ratios, config).values.astype(np.float32, copy=False)
        metrics["rollout_is_mean"] = float(weights.mean())
    rules = config.rejection_rules()
    if rules:
        accepted = accepted_tokens(log_ratios, rules)
        metrics["rollout_rs_masked_fraction"] = float(1 - accepted.values.mean())
        metrics["rollout_rs_seq_masked_fraction"] = float(np.mean([not row.all() for row in accepted]))
        if config.bypass_mode:
            weights = weights * accepted.values
        else:
            kept = mask.filled_with(accepted.values)
            batch = batch.with_columns(loss_mask=kept, tokens=kept.row_sums().astype(np.int64))
    return batch.with_columns(importance_weights=mask.filled_with(weights)), metrics
