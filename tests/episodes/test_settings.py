"""The keys of asynchronous training: their rules, their defaults, and what becomes of verl's older ones."""

import pytest

from tests.runs import ACTOR, MODE, ROLLOUT, ahead
from verl_lite import ConfigError, load_config
from verl_lite.config.loading import config_to_yaml
from verl_lite.config.plan import describe_plan, make_plan

SEPARATE, CORRECTION = f"{MODE}=separate_async {ROLLOUT}.nnodes=1", "algorithm.rollout_correction"
SYNC_STEP, BOUND = "trainer.v1.separate_async.parameter_sync_step", "trainer.v1.sampler.max_off_policy_threshold"
EIGHT = "trainer.n_gpus_per_node=8"


@pytest.mark.parametrize(
    ("overrides", "remedy"),
    [
        (f"{MODE}=separate_async", f"{ROLLOUT}.nnodes=1"),
        (f"{MODE}=colocate_async {ROLLOUT}.nnodes=2", f"{MODE}=separate_async"),
        ("rollout.nnodes=1 rollout.n_gpus_per_node=2 actor_rollout_ref.hybrid_engine=false", f"{MODE}=separate_async"),
        (f"{SEPARATE} {SYNC_STEP}=3", f"{SYNC_STEP}=4"),
        (f"{SEPARATE} {SYNC_STEP}=12 {BOUND}=2", f"{BOUND}=3"),
        (
            f"{SEPARATE} {EIGHT} {ROLLOUT}.n_gpus_per_node=6 {ROLLOUT}.tensor_model_parallel_size=4",
            f"{ROLLOUT}.tensor_model_parallel_size=3",
        ),
        (
            f"{CORRECTION}.bypass_mode=true {CORRECTION}.loss_type=reinforce {ACTOR}.policy_loss.loss_mode=gspo",
            f"{CORRECTION}.loss_type=ppo_clip",
        ),
    ],
)
def test_a_refusal_gives_an_override_that_passes(overrides, remedy):
    with pytest.raises(ConfigError, match=f"use  {remedy}"):
        load_config(overrides.split())
    load_config([*overrides.split(), remedy])


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ("async_training.staleness_threshold=0.5", "separate_async.num_warmup_batches"),
        ("async_training.trigger_parameter_sync_step=4", "parameter_sync_step to"),
        ("async_training.partial_rollout=true", f"{MODE}=separate_async"),
        ("rollout.total_rollout_steps=100", "trainer.total_training_steps"),
        (f"{SEPARATE} trainer.v1.separate_async.hybrid_rollout.enable_switch=true", "colocate_async"),
        (f"{CORRECTION}.rollout_rs=geometric", "seq_mean_k1"),
        (f"{CORRECTION}.rollout_rs=token_k1", "needs a threshold"),
        (f"{CORRECTION}.rollout_rs=token_k2 {CORRECTION}.rollout_rs_threshold=0.5_2", "upper bound alone"),
        (f"{CORRECTION}.rollout_rs=token_k1 {CORRECTION}.rollout_rs_threshold=0.52", "must be above 1"),
        (f"{CORRECTION}.rollout_rs=token_k1 {CORRECTION}.rollout_rs_threshold='2,3'", "2 thresholds for 1"),
        (f"{CORRECTION}.rollout_is_threshold=3_2", "lower bound below"),
        (f"{CORRECTION}.rollout_is_threshold=0", "must be positive"),
    ],
)
def test_what_cannot_be_mapped_is_refused_with_advice(overrides, told):
    with pytest.raises(ConfigError, match=told):
        load_config(overrides.split())


def test_a_launch_of_verls_separate_mode():
    theirs = f"{SEPARATE} {EIGHT} {SYNC_STEP}=4 actor_rollout_ref.hybrid_engine=False {BOUND}=3"
    theirs += f" {ROLLOUT}.checkpoint_engine.backend=nccl {ROLLOUT}.tensor_model_parallel_size=2"
    config = load_config([*theirs.split(), "trainer.v1.separate_async.num_warmup_batches=4"])
    plan = make_plan(config).rollout
    assert (plan.world_size, plan.engines, plan.steps_between_syncs, plan.prompts_ahead) == (8, 4, 1, 2048)
    assert "at most 2 steps; no group is dropped" in describe_plan(config, None)


@pytest.mark.parametrize(
    ("overrides", "weights"),
    [
        ([], None),
        (ahead("colocate_async", 0), None),
        (ahead("colocate_async", 0.5), "token"),
        ([*ahead("separate_async", 0), f"{SYNC_STEP}=8"], "token"),
        ([*ahead("separate_async", 1), f"{CORRECTION}.rollout_is=null"], None),
        ([*ahead("separate_async", 1), f"{CORRECTION}.rollout_is=sequence"], "sequence"),
        ([*ahead("separate_async", 1), f"{CORRECTION}.bypass_mode=true"], None),
    ],
)
def test_stale_samples_are_corrected_by_default_and_a_saved_config_means_the_same(overrides, weights, tmp_path):
    config = load_config(overrides)
    (tmp_path / "saved.yaml").write_text(config_to_yaml(config))
    assert config.algorithm.rollout_correction.rollout_is == weights and load_config([], "saved", tmp_path) == config


def test_a_synchronous_runs_config_is_corrected_when_it_is_launched_asynchronously(tmp_path):
    (tmp_path / "saved.yaml").write_text(config_to_yaml(load_config()))
    assert load_config([f"{MODE}=colocate_async"], "saved", tmp_path).algorithm.rollout_correction.rollout_is == "token"
