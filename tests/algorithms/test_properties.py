import numpy as np
import pytest

from tests.algorithms.estimates import estimate
from verl_lite import register_adv_est
from verl_lite.algorithms.correction import importance_weights
from verl_lite.algorithms.discounting import discounted_sums
from verl_lite.algorithms.kl import next_kl_coef
from verl_lite.algorithms.moments import Moments
from verl_lite.algorithms.schedules import learning_rate
from verl_lite.batch import Ragged
from verl_lite.config.roles import OptimConfig
from verl_lite.config.schema import AlgorithmConfig, KlControlConfig, RolloutCorrectionConfig
from verl_lite.registry import GROUP_ESTIMATORS


@pytest.mark.parametrize("name", GROUP_ESTIMATORS)
def test_equal_rewards_in_fp32_and_a_lone_survivor_give_exactly_zero(name):
    rewards = Ragged.from_rows([[0] * length + [0.35] for length in range(8)], np.float32)
    assert not estimate(AlgorithmConfig(adv_estimator=name), rewards, [0] * 7 + [1])[0].any()


@pytest.mark.parametrize("name", ["remax", "reinforce_plus_plus"])
def test_one_number_an_episode_is_what_the_sums_over_its_tokens_give(name):
    rewards = Ragged.from_rows([[0] * length + [length % 3] for length in range(8)], np.float32)
    by_episode, by_token = (
        estimate(AlgorithmConfig(adv_estimator=name, use_kl_in_reward=per_token), rewards, [0] * 8, None, np.ones(8))
        for per_token in (False, True)
    )
    np.testing.assert_allclose(by_episode, by_token, atol=1e-6)


def test_moments_of_parts_add_up_to_those_of_the_whole():
    values = np.random.default_rng(0).normal(1000, 1, 50)
    merged = Moments.merge([Moments.of(values[:7]), Moments.of(values[:0]), Moments.of(values[7:])])
    assert merged == pytest.approx((50, values.mean(), 50 * values.var(), values.min(), values.max()))


@pytest.mark.parametrize("discount", [0.0, 0.9, 1.0])
def test_discounted_sums_carry_over_blocks_and_stay_within_their_row(discount):
    rows = [np.random.default_rng(length).normal(size=length) for length in (1, 64, 65, 200, *[3, 2] * 130, 70)]
    for row, sums in zip(rows, discounted_sums(Ragged.from_rows(rows, float), discount), strict=True):
        expected = [sum(x * discount**k for k, x in enumerate(row[start:])) for start in range(len(row))]
        np.testing.assert_allclose(sums, expected, atol=1e-9)


def test_warm_up_then_cosine():
    config = OptimConfig(lr=1.0, lr_warmup_steps_ratio=0.2, lr_scheduler_type="cosine", min_lr_ratio=0.1)
    assert [learning_rate(config, done, 10) for done in (0, 1, 2, 6, 10)] == pytest.approx([0, 0.5, 1, 0.55, 0.1])


def test_the_adaptive_kl_coefficient_moves_toward_its_target_by_a_bounded_step():
    config = KlControlConfig(type="adaptive", target_kl=0.1, horizon=100)
    assert [next_kl_coef(1.0, kl, 50, config) for kl in (9, 0.11, 0)] == pytest.approx([1.1, 1.05, 0.9])
    assert next_kl_coef(1.0, 9, 50, KlControlConfig()) == 1.0


@pytest.mark.parametrize(("level", "expected"), [("token", [1.5, 0.5, 2.0]), ("sequence", [0.75, 0.75, 2.0])])
def test_importance_weights_are_truncated(level, expected):
    trainer = Ragged.from_rows([np.log([1.5, 0.5]), np.log([3.0])], float)
    weights = importance_weights(trainer, RolloutCorrectionConfig(rollout_is=level))
    assert weights.values == pytest.approx(expected)


def test_a_built_in_name_cannot_be_replaced():
    with pytest.raises(ValueError, match="built in"):
        register_adv_est("grpo")(lambda inputs, config: inputs.scores)
