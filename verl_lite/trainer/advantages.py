"""From a batch's scores to its per-token rewards, advantages and returns."""

from functools import partial

import numpy as np
import torch

from verl_lite.algorithms.advantages import AdvantageInputs, estimate_advantages
from verl_lite.algorithms.kl import kl_estimate
from verl_lite.batch import Batch
from verl_lite.preflight.context import RunContext
from verl_lite.run.state import TrainState
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.named_inputs import named_input


def add_advantages(batch: Batch, context: RunContext, state: TrainState, metrics: StepMetrics) -> Batch:
    """The algorithms see only the tokens in the loss mask. All others get 0, and a row with none is left out."""
    config, algorithm, mask, kl_coef = context.config, context.config.algorithm, batch["loss_mask"], state.kl_coef
    counted = mask.where(mask)
    if not counted.lengths.all():
        return add_advantages(batch.take(np.flatnonzero(counted.lengths)), context, state, metrics)
    rewards = counted.like(np.zeros(len(counted.values), np.float32))
    if algorithm.use_kl_in_reward:
        old, ref = (torch.from_numpy(batch[name].where(mask).values) for name in ("old_log_probs", "ref_log_probs"))
        kl = counted.like(kl_estimate(old, ref, algorithm.kl_penalty).numpy())
        rewards = counted.like(-kl_coef * kl.values)
        metrics["actor/reward_kl_penalty"] = float((kl.row_sums() / kl.lengths).mean())
        metrics["actor/reward_kl_penalty_coeff"] = kl_coef
    rewards.values[rewards.offsets[1:] - 1] += batch["score"]

    if config.distillation.is_alone:
        nothing = mask.like(np.zeros(len(mask.values), np.float32))
        return batch.with_columns(reward=batch["score"], advantages=nothing, returns=nothing)

    values = batch["values"].where(mask) if config.uses_critic else None
    baseline = batch["greedy_score"] if algorithm.adv_estimator == "remax" else None
    inputs = AdvantageInputs(
        rewards, batch["group"], values, baseline, partial(named_input, context, state.step + 1, batch)
    )
    estimates = estimate_advantages(inputs, algorithm)
    advantages, returns = (mask.filled_with(one.values.astype(np.float32, copy=False)) for one in estimates)
    return batch.with_columns(reward=inputs.scores, advantages=advantages, returns=returns)
