import numpy as np
import pytest

from verl_lite import load_config
from verl_lite.algorithms.correction import accepted_tokens, importance_weights
from verl_lite.batch import Ragged

# The trainer's probability over the rollout's, for the tokens of three responses.
LOG_RATIOS = Ragged.from_rows(map(np.log, [[1.0, 1.1], [2.0, 0.5, 1.0], [0.6]]), np.float64)


def settings(*overrides):
    return load_config([f"algorithm.rollout_correction.{one}" for one in overrides]).algorithm.rollout_correction


@pytest.mark.parametrize(
    ("rules", "threshold", "accepted"),
    [
        ("token_k1", "1.5", [1, 1, 0, 0, 1, 0]),
        ("token_k1", "0.4_1", [1, 1, 1, 0, 1, 0]),
        ("token_k2", "0.2", [1, 1, 0, 0, 1, 1]),
        ("token_k3", "0.2", [1, 1, 0, 1, 1, 1]),
        ("seq_sum_k1", "1.05", [0, 0, 1, 1, 1, 0]),
        ("seq_mean_k1", "1.05", [1, 1, 1, 1, 1, 0]),
        ("seq_sum_k2", "0.2", [1, 1, 0, 0, 0, 1]),
        ("seq_mean_k2", "0.15", [1, 1, 0, 0, 0, 1]),
        ("seq_sum_k3", "0.1", [1, 1, 0, 0, 0, 0]),
        ("seq_mean_k3", "0.2", [1, 1, 1, 1, 1, 1]),
        ("seq_max_k2", "0.2", [1, 1, 0, 0, 0, 1]),
        ("seq_max_k3", "0.2", [1, 1, 0, 0, 0, 1]),
        ("'seq_mean_k1,token_k3'", "'0.9_1.1,0.2'", [1, 1, 0, 1, 1, 0]),
    ],
)
def test_each_rule_of_rejection(rules, threshold, accepted):
    config = settings(f"rollout_rs={rules}", f"rollout_rs_threshold={threshold}")
    assert accepted_tokens(LOG_RATIOS, config.rejection_rules()).values.tolist() == accepted


def test_a_weight_outside_two_bounds_becomes_zero():
    weights = importance_weights(LOG_RATIOS, settings("rollout_is=token", "rollout_is_threshold=0.55_1.5"))
    assert weights.values == pytest.approx([1, 1.1, 0, 0, 1, 0.6])
    none_left = settings("rollout_is=token", "rollout_is_threshold=3_4", "rollout_is_batch_normalize=true")
    assert importance_weights(LOG_RATIOS, none_left).values.tolist() == [0] * 6
