"""From a batch's scores to its per-token rewards, advantages and returns."""

import numpy as np
import torch

from verl_lite.algorithms.advantages import AdvantageInputs, estimate_advantages
from verl_lite.algorithms.aggregation import importance_weights
from verl_lite.algorithms.kl import kl_estimate
from verl_lite.batch import Batch, Ragged
from verl_lite.config.schema import Config
from verl_lite.trainer.metrics import StepMetrics


def add_advantages(batch: Batch, config: Config, kl_coef: float, metrics: StepMetrics) -> Batch:
    """The algorithms see only the tokens in the loss mask. All others get 0, and a row with none is left out."""
    algorithm, mask = config.algorithm, batch["loss_mask"]
    counted = mask.where(mask)
    if not counted.lengths.all():
        return add_advantages(batch.take(np.flatnonzero(counted.lengths)), config, kl_coef, metrics)
    rewards = counted.like(np.zeros(len(counted.values), np.float32))
    if algorithm.use_kl_in_reward:
        old, ref = (torch.from_numpy(batch[name].where(mask).values) for name in ("old_log_probs", "ref_log_probs"))
        kl = counted.like(kl_estimate(old, ref, algorithm.kl_penalty).numpy())
        rewards = counted.like(-kl_coef * kl.values)
        metrics["actor/reward_kl_penalty"] = float((kl.row_sums() / kl.lengths).mean())
        metrics["actor/reward_kl_penalty_coeff"] = kl_coef
    rewards.values[rewards.offsets[1:] - 1] += batch["score"]

    values = batch["values"].where(mask) if "values" in batch else None
    inputs = AdvantageInputs(rewards, batch["group"], values, batch.columns.get("greedy_score"))
    columns = dict(zip(("advantages", "returns"), estimate_advantages(inputs, algorithm), strict=True))
    if algorithm.rollout_correction.rollout_is:
        trainer, rollout = (batch[name].where(mask) for name in ("old_log_probs", "rollout_log_probs"))
        weights = columns["importance_weights"] = importance_weights(trainer, rollout, algorithm.rollout_correction)
        metrics["rollout_corr/rollout_is_mean"] = float(weights.values.mean())
    return batch.with_columns(reward=inputs.scores, **{name: _unmask(col, mask) for name, col in columns.items()})


def _unmask(column: Ragged, mask: Ragged) -> Ragged:
    if len(column.values) == len(mask.values):
        return mask.like(column.values.astype(np.float32, copy=False))
    values = np.zeros(len(mask.values), np.float32)
    values[mask.values] = column.values
    return mask.like(values)
