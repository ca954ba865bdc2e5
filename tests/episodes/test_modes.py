"""The asynchronous modes on real workers, with no fault."""

import asyncio
import json

import pytest

from tests.episodes.versions import assert_each_token_has_its_versions_log_prob, record_sequences
from tests.planted import plant
from tests.runs import ACTOR, ASYNC_MODES, MODEL, ROLLOUT, VARIED, ahead, relative_gap
from tests.tiny import save_moe_with_a_router_bias
from verl_lite import RewardError, load_config
from verl_lite.episodes.filters import has_tries_left
from verl_lite.preflight import run_preflight

WORST = "training/off_policy/trajectory_staleness_worst/max"
GAP, BOUND = "training/rollout_log_probs_diff_max", "trainer.v1.sampler.max_off_policy_threshold"
SLOW_FOR_G = ("data.max_response_length=6", "reward.custom_reward_function.name=slow_for_g")
ONE_EPOCH = ("trainer.total_training_steps=null", "trainer.total_epochs=1", "data.train_max_samples=64")
BUCKET = f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"
ALGORITHMS = {
    "ppo": (
        *VARIED,
        "algorithm.adv_estimator=gae",
        "algorithm.use_kl_in_reward=true",
        f"{ACTOR}.ppo_mini_batch_size=4",
    ),
    "dapo": ("algorithm.filter_groups.enable=true", "data.gen_batch_size=6"),
    "remax": (*VARIED, "algorithm.adv_estimator=remax"),
}


def steps(count):
    return f"trainer.total_training_steps={count}"


@pytest.fixture(scope="module")
def epoch(train):
    return train(*ONE_EPOCH).trained_prompts()


@pytest.mark.parametrize("name", ALGORITHMS)
def test_with_nothing_ahead_both_modes_equal_synchronous_training(name, train):
    settings = [*ALGORITHMS[name], steps(3), "trainer.save_freq=3", "trainer.test_freq=2"]
    expected = train(*settings)
    for mode in ASYNC_MODES:
        run = train(*settings, *ahead(mode, 0))
        assert [run.responses(step) for step in (1, 2, 3)] == [expected.responses(step) for step in (1, 2, 3)]
        assert run.lines("validation/2.jsonl") == expected.lines("validation/2.jsonl")
        assert relative_gap(run.saved(3), expected.saved(3)) == 0


@pytest.mark.parametrize("mode", ASYNC_MODES)
def test_slow_prompts_are_passed_over_but_each_is_trained_once_within_the_bound(mode, train, epoch):
    run = train(*SLOW_FOR_G, *ONE_EPOCH, *ahead(mode, 1.5), f"{BOUND}=3")
    assert run.trained_prompts() == epoch and not any(prompt.startswith("g") for prompt in run.prompts(1))
    assert max(line[WORST] for line in run.metrics) == 2
    assert all(0 <= line[f"perf/idle_share/{side}"] <= 1 for line in run.metrics for side in ("trainer", "rollout"))
    assert run.events("warning") == []


def test_with_drop_a_stale_group_is_replaced_and_counted(train):
    drops = ["reward.custom_reward_function.reward_kwargs.seconds=2", "trainer.v1.sampler.max_off_policy_strategy=drop"]
    run = train(*SLOW_FOR_G, *drops, *ahead("colocate_async", 1), f"{BOUND}=2", steps(6), "trainer.save_freq=6")
    dropped = sum(line["training/off_policy/dropped_prompts"] for line in run.metrics)
    state = json.loads((run.folder / "global_step_6" / "manifest.json").read_text())["state"]
    assert dropped > 0 and 6 * 8 + dropped + len(state["pending"]) == state["sampler"]["position"]
    assert max(line[WORST] for line in run.metrics) <= 1


@pytest.mark.parametrize("mode", ASYNC_MODES)
def test_a_paused_response_goes_on_under_new_weights_and_no_stale_key_is_used(mode, train, tiny, monkeypatch):
    taken = record_sequences(monkeypatch)
    settings = [*VARIED, "data.max_response_length=60", f"{ROLLOUT}.max_num_seqs=24", "trainer.save_freq=1"]
    run = train(*settings, *ahead(mode, 3), steps(4), f"{ROLLOUT}.ignore_eos=true")
    assert_each_token_has_its_versions_log_prob(taken, run, tiny.model, tolerance=1e-4)


def test_weights_go_every_second_step_and_validation_uses_the_present_ones(train):
    settings = [*VARIED, *ahead("separate_async", 0), "trainer.v1.separate_async.parameter_sync_step=2", steps(5)]
    run = train(*settings, "trainer.test_freq=3", "trainer.save_freq=3")
    assert [line[WORST] for line in run.metrics] == [0, 1, 0, 0, 1]
    assert [line[GAP] < 1e-4 for line in run.metrics] == [True, False, True, True, False]
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.folder}/global_step_3"]
    assert train(*VARIED, *resume, "trainer.val_only=true").lines("validation/3.jsonl") == run.lines(
        "validation/3.jsonl"
    )


@pytest.mark.parametrize("mode", ASYNC_MODES)
def test_validation_beside_unfinished_training_uses_one_version(mode, train):
    sampled = f"{ROLLOUT}.val_kwargs={{do_sample: true, temperature: 1}}"
    run = train(*VARIED, sampled, *ahead(mode, 2), steps(4), "trainer.test_freq=2", "trainer.save_freq=2")
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={run.folder}/global_step_2"]
    alone = train(*VARIED, sampled, *resume, "trainer.val_only=true")
    assert alone.lines("validation/2.jsonl") == run.lines("validation/2.jsonl")


def test_sharded_weights_and_buffers_reach_two_rollout_ranks_in_buckets_smaller_than_a_tensor(train, tmp_path):
    settings = [f"{MODEL}.path={save_moe_with_a_router_bias(tmp_path)}", f"{BUCKET}=0.0301", steps(3)]
    run = train(*VARIED, *settings, *ahead("separate_async", 0, rollout_workers=2), workers=2)
    assert max(line[GAP] for line in run.metrics) < 1e-4
    workers = json.loads((run.folder / "workers.json").read_text())
    assert [(one["group"], one["rank"]) for one in workers] == [(g, r) for g in ("trainer", "rollout") for r in (0, 1)]
    assert len(set(run.pids)) == 4


def test_the_filter_replaces_groups_and_every_drawn_prompt_is_accounted_for(train):
    settings = ["algorithm.filter_groups.enable=true", f"{ROLLOUT}.n=2", "trainer.save_freq=3", steps(3)]
    run = train(*settings, *ahead("separate_async", 2))
    state = json.loads((run.folder / "global_step_3" / "manifest.json").read_text())["state"]
    filtered, drawn = sum(line["train/filtered_prompts"] for line in run.metrics), state["sampler"]["position"]
    assert filtered > 0 and 3 * 8 + filtered + len(state["pending"]) == drawn
    assert len(set(run.trained_prompts())) == 24 and all(line["actor/skipped_responses"] == 0 for line in run.metrics)


def test_with_no_try_left_the_filter_waits_for_groups_that_may_still_pass(tiny, tmp_path):
    settings = ["algorithm.filter_groups={enable: true, max_num_gen_batches: 2}", *ahead("colocate_async", 1)]
    context = run_preflight(load_config(tiny.overrides(tmp_path, *settings))).context
    assert has_tries_left(context, seen=23, candidates=0) and not has_tries_left(context, seen=24, candidates=8)
    with pytest.raises(RewardError, match="After 2 tries, only 7"):
        has_tries_left(context, seen=24, candidates=7)


def test_a_separate_rollout_and_its_rewards_work_during_the_update(train, tmp_path):
    slow_updates = plant(tmp_path, "slow", times=9)
    settings = [*VARIED, "data.max_response_length=20", f"{ROLLOUT}.ignore_eos=true", f"{ROLLOUT}.max_num_seqs=32"]
    run = train(*settings, slow_updates, *ahead("separate_async", 1), steps(4), folder=tmp_path)
    assert min(line["perf/idle_share/trainer"] for line in run.metrics[1:]) == pytest.approx(0, abs=0.02)


def test_fit_works_inside_a_running_event_loop_as_in_a_notebook(train):
    async def cell():
        return train(*VARIED, *ahead("colocate_async", 1))

    assert len(asyncio.run(cell()).metrics) == 2


@pytest.mark.parametrize("resumed_as", [ahead("separate_async", 1), []])
def test_a_checkpoint_brings_back_what_was_admitted_in_any_mode(resumed_as, train, epoch, tmp_path):
    run = train(*SLOW_FOR_G, *ONE_EPOCH, *ahead("colocate_async", 3), "trainer.save_freq=2", folder=tmp_path)
    manifest = json.loads((tmp_path / "global_step_2" / "manifest.json").read_text())
    assert manifest["format_version"] == 2 and len(manifest["state"]["pending"]) == 24
    resume = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={tmp_path}/global_step_2"]
    assert train(*VARIED, *ONE_EPOCH, *resume, *resumed_as, folder=tmp_path).trained_prompts() == epoch
    assert len(run.events("resume")) == 1
