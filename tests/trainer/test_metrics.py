import numpy as np
import pytest

from verl_lite.batch import Batch, Ragged
from verl_lite.trainer.metrics import policy_metrics


def test_the_gap_to_the_rollout_is_over_all_counted_tokens_of_a_large_batch():
    random = np.random.default_rng(0)
    lengths = random.integers(1, 9, 300)
    trainer, rollout = -random.random((2, lengths.sum()))
    counted = random.random(lengths.sum()) < 0.8
    shape = Ragged.from_lengths(counted, lengths)
    metrics = policy_metrics(
        Batch({"log_probs": shape.like(trainer), "entropy": shape.like(-trainer)}),
        Batch({"loss_mask": shape, "rollout_log_probs": shape.like(rollout)}),
    )
    for name, gap in {"probs": np.exp(trainer) - np.exp(rollout), "log_probs": trainer - rollout}.items():
        assert metrics[f"training/rollout_{name}_diff_mean"] == pytest.approx(abs(gap[counted]).mean())
        assert metrics[f"training/rollout_{name}_diff_max"] == pytest.approx(abs(gap[counted]).max())
