"""Corrections for tokens that the rollout drew with other probabilities than the trainer's.

`log_ratios` is the trainer's log-prob less the rollout's, for the tokens in the loss mask.
"""

from collections.abc import Callable

import numpy as np

from verl_lite.batch import Ragged
from verl_lite.config.off_policy import Bounds, RejectionRule, RolloutCorrectionConfig

MAX_LOG_RATIO = 20
ESTIMATORS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "k1": np.negative,
    "k2": lambda log_ratios: 0.5 * log_ratios**2,
    "k3": lambda log_ratios: np.expm1(log_ratios) - log_ratios,
}
REDUCTIONS: dict[str, Callable[[np.ndarray], float]] = {"seq_sum": np.sum, "seq_mean": np.mean, "seq_max": np.max}


def importance_weights(log_ratios: Ragged, config: RolloutCorrectionConfig) -> Ragged:
    by_sequence = config.rollout_is == "sequence"
    lower, upper = Bounds.parse(config.rollout_is_threshold)
    exponents = log_ratios.row_sums().astype(log_ratios.values.dtype) if by_sequence else log_ratios.values
    ratios = np.exp(exponents.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))
    weights = np.minimum(ratios, upper) if lower is None else ratios * ((lower <= ratios) & (ratios <= upper))
    if config.rollout_is_batch_normalize and weights.any():
        weights /= weights.mean()
    return log_ratios.spread(weights) if by_sequence else log_ratios.like(weights)


def accepted_tokens(log_ratios: Ragged, rules: list[RejectionRule]) -> Ragged:
    """A token must pass every rule. As in verl, `k1` bounds rollout / trainer, which is the weight's inverse."""
    accepted = np.ones(len(log_ratios.values), bool)
    for level, estimator, (lower, upper) in rules:
        divergence = log_ratios.like(ESTIMATORS[estimator](log_ratios.values.clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)))
        if level != "token":
            divergence = divergence.spread(np.array([REDUCTIONS[level](row) for row in divergence]))
        if lower is None:
            accepted &= divergence.values <= upper
        else:
            accepted &= (np.log(lower) <= divergence.values) & (divergence.values <= np.log(upper))
    return log_ratios.like(accepted)
