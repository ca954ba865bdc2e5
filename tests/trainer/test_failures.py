import math

import pytest

from tests.planted import plant
from tests.runs import ACTOR, VARIED, Run, relative_gap
from verl_lite import DivergedError, RewardError, WorkerError

FAULTY_REWARDS = """
import time

def hangs(extra_info): time.sleep(600)
def sometimes(solution_str): return None if solution_str.startswith("a") else len(solution_str)
"""


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY_REWARDS)
    key = "reward.custom_reward_function"
    return lambda name: (f"{key}.path={tmp_path}/faulty.py", f"{key}.name={name}")


def test_an_infinite_gradient_on_one_rank_is_skipped_on_all(train, tmp_path):
    fault = plant(tmp_path, "inf", call=2, rank=1)
    run = train(*VARIED, fault, "trainer.total_training_steps=3", "trainer.save_freq=1", workers=2, folder=tmp_path)
    assert [line["actor/skipped_updates"] for line in run.metrics] == [0, 1, 0]
    assert relative_gap(run.saved(2), run.saved(1)) == 0 < relative_gap(run.saved(3), run.saved(2))


def test_several_in_a_row_stop_the_run_and_no_bad_weight_is_saved(train, tmp_path):
    fault = plant(tmp_path, "inf", times=9)
    with pytest.raises(DivergedError, match="3 updates in a row"):
        train(*VARIED, fault, "trainer.total_training_steps=9", "trainer.save_freq=1", workers=2, folder=tmp_path)
    run = Run(tmp_path)
    assert (run.failure["kind"], run.failure["step"], run.failure["rank"]) == ("diverged", 3, None)
    assert all(math.isfinite(tensor.sum()) for tensor in run.saved(2).values())


def test_a_rank_that_sleeps_in_compute_log_prob(train, tmp_path):
    settings = [
        plant(tmp_path, "sleep", "forward", call=2, rank=1),
        f"{ACTOR}.ppo_epochs=2",
        "watchdog.stall_timeout_s=5",
    ]
    with pytest.raises(WorkerError):
        train(*settings, workers=2, folder=tmp_path, fresh=True)
    failure = Run(tmp_path).failure
    assert [failure[key] for key in ("kind", "rank", "method", "step")] == ["stalled", 1, "actor.compute_log_prob", 1]
    assert "planted.py" in failure["stacks"]["1"] and "planted.py" in failure["stacks"]["0"]


def test_out_of_memory_names_the_phase_and_the_keys_and_twice_ends_the_restarts(train, tmp_path):
    with pytest.raises(WorkerError, match=r"(?s)Memory ran out in actor\.update.*ppo_max_token_len.*second time"):
        train(plant(tmp_path, "out of memory", times=9), "trainer.max_restarts=5", folder=tmp_path)
    assert [event["kind"] for event in Run(tmp_path).lines("events.jsonl")].count("restart") == 1


def test_a_hanging_reward_is_named_with_its_row(train, reward, tmp_path):
    with pytest.raises(RewardError, match=r"(?s)faulty\.py.*train\.jsonl, row \d+"):
        train(*reward("hangs"), "reward.timeout_s=1", folder=tmp_path)
    assert (Run(tmp_path).failure["kind"], Run(tmp_path).failure["step"]) == ("reward", 1)


def test_a_skipped_response_is_out_of_its_group_and_the_loss(train, reward, tiny):
    from tests import plain

    run = train(*reward("sometimes"), "reward.on_error=skip", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
    lines = run.responses()
    assert 0 < run.metrics[0]["reward/skipped"] == 32 - len(lines)
    assert (
        relative_gap(run.first_gradient(), plain.policy_gradient(tiny.model, lines, plain.grpo_advantages(lines)))
        < 1e-4
    )


def test_constant_rewards_and_cut_off_responses_are_warned_of_once(train):
    settings = ["reward.custom_reward_function.name=constant", "actor_rollout_ref.rollout.ignore_eos=true"]
    events = train(*settings, "trainer.total_training_steps=12").lines("events.jsonl")
    warnings = {event["step"]: event["message"] for event in events if event["kind"] == "warning"}
    assert list(warnings) == [5, 10]
    assert "cut off" in warnings[5] and "same reward" in warnings[10]


def test_drifting_log_probs_are_warned_of(caplog):
    from verl_lite.trainer.health import HealthCheck

    healthy = {"critic/score/max": 1, "critic/score/min": 0, "response_length/clip_ratio": 0}
    HealthCheck().observe(healthy | {"training/rollout_log_probs_diff_mean": 0.04})
    assert not caplog.text
    HealthCheck().observe(healthy | {"training/rollout_log_probs_diff_mean": 0.6})
    assert "differ from the trainer's by 0.60" in caplog.text
