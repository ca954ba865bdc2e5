"""The benchmark of the driver stands in for the workers, so it must follow what they send."""

import pytest

from benchmarks.instant_workers import time_steps


@pytest.mark.parametrize("setting", ["algorithm.adv_estimator=grpo", "algorithm.use_kl_in_reward=true"])
def test_the_real_step_takes_the_stand_ins_answers(setting):
    mini_batches = [f"{role}.ppo_mini_batch_size=4" for role in ("actor_rollout_ref.actor", "critic")]
    assert len(time_steps([setting, *mini_batches], responses=32, length=4, ranks=8)) == 5
