"""Runs an estimator on given per-token rewards."""

import numpy as np

from verl_lite.algorithms.advantages import AdvantageInputs, estimate_advantages
from verl_lite.batch import Ragged


def estimate(config, rewards, group, values=None, greedy_scores=None):
    """The advantages and the returns, each with a number for every token."""
    inputs = AdvantageInputs(
        rewards.row_sums(), rewards.lengths, np.array(group), lambda: rewards, values, greedy_scores
    )
    estimates = estimate_advantages(inputs, config)
    return [(one if isinstance(one, Ragged) else rewards.spread(one)).values for one in estimates]
