import numpy as np
import pytest

from verl_lite.algorithms.policy_statistics import policy_metrics, row_statistics
from verl_lite.batch import Ragged


def test_the_gap_to_the_rollout_is_over_all_counted_tokens_of_a_large_batch():
    random = np.random.default_rng(0)
    lengths = random.integers(1, 9, 300)
    trainer, rollout = -random.random((2, lengths.sum()))
    counted = random.random(lengths.sum()) < 0.8
    shape = Ragged.from_lengths(counted, lengths)
    records = row_statistics(shape.like(trainer), shape.like(-trainer), shape.like(rollout), shape)
    metrics = policy_metrics(records, counted.sum())
    for name, gap in {"probs": np.exp(trainer) - np.exp(rollout), "log_probs": trainer - rollout}.items():
        assert metrics[f"training/rollout_{name}_diff_mean"] == pytest.approx(abs(gap[counted]).mean())
        assert metrics[f"training/rollout_{name}_diff_max"] == pytest.approx(abs(gap[counted]).max())
