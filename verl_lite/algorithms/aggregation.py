"""The weights that turn per-token losses into one number."""

import numpy as np

from verl_lite.config.roles import Aggregation

# As in verl, the policy term of these losses is always averaged as `seq-mean-token-mean`.
SEQUENCE_LOSSES = ("gspo", "sapo", "geo_mean")


def loss_weights(token_counts: np.ndarray, mode: Aggregation, max_response_length: float) -> np.ndarray:
    """For each episode of a whole mini-batch, the weight of each of its tokens."""
    responses = max(int(np.count_nonzero(token_counts)), 1)
    divisors: dict[str, float | np.ndarray] = {
        "token-mean": max(token_counts.sum(), 1),
        "token-sum": 1,
        "seq-mean-token-sum": responses,
        "seq-mean-token-mean": responses * np.maximum(token_counts, 1),
        "seq-mean-token-sum-norm": responses * max_response_length,
    }
    return np.ones(len(token_counts)) / divisors[mode]
