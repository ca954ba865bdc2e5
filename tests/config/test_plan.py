import json

from tests.runs import ahead
from verl_lite.config.loading import load_config
from verl_lite.config.plan import PassPlan, describe_plan, make_plan, plan_summary, total_steps

ACTOR, ROLLOUT, REF = (f"actor_rollout_ref.{role}" for role in ("actor", "rollout", "ref"))
SP = "ulysses_sequence_parallel_size"
BASE = f"trainer.n_gpus_per_node=4 data.train_batch_size=32 {ACTOR}.ppo_mini_batch_size=8"


def load(overrides=""):
    return load_config(f"{BASE} {overrides}".split())


def test_every_pass_gets_its_own_layout_and_limit():
    plan = make_plan(
        load(
            f"{ROLLOUT}.n=3 {ACTOR}.ppo_epochs=2 {ACTOR}.{SP}=2 {ACTOR}.ppo_micro_batch_size=8 "
            f"{ACTOR}.use_kl_loss=true {REF}.{SP}=4 {REF}.log_prob_micro_batch_size_per_gpu=5 "
            "critic.ppo_micro_batch_size=8 critic.ppo_mini_batch_size=16 "
            "reward_model.enable=true reward_model.model.path=m"
        )
    )
    assert (plan.world_size, plan.prompts, plan.sequences, plan.actor_updates, plan.critic_updates) == (4, 32, 96, 8, 4)
    assert plan.passes == {
        "actor": PassPlan(2, 2, max_rows=4, rows_per_rank=12),
        "log_prob": PassPlan(2, 2, max_tokens=2 * 16384, rows_per_rank=48),
        "ref": PassPlan(4, 1, max_rows=5, rows_per_rank=96),
        "critic": PassPlan(1, 4, max_rows=2, rows_per_rank=12),
        "values": PassPlan(1, 4, max_rows=2, rows_per_rank=24),
        "reward_model": PassPlan(1, 4, max_tokens=32768, rows_per_rank=24),
    }


def test_only_passes_in_use_are_planned():
    assert list(make_plan(load("algorithm.adv_estimator=remax")).passes) == ["actor", "log_prob"]


def test_dynamic_batching_overrides_a_size():
    actor = make_plan(load(f"{ACTOR}.use_dynamic_bsz=true {ACTOR}.ppo_micro_batch_size=4")).passes["actor"]
    assert (actor.max_rows, actor.max_tokens) == (None, 16384)


def test_a_forward_size_overrides_the_critics_update_size():
    plan = make_plan(load("critic.ppo_micro_batch_size_per_gpu=1 critic.forward_micro_batch_size=12"))
    assert plan.passes["values"].max_rows == 3


def test_under_lora_the_reference_has_the_actors_layout():
    plan = make_plan(load(f"actor_rollout_ref.model.lora_rank=4 {ACTOR}.use_kl_loss=true {ACTOR}.{SP}=2 {REF}.{SP}=1"))
    assert plan.passes["ref"].sequence_parallel == 2


def test_a_per_gpu_size_above_a_ranks_share_is_a_cap():
    actor = plan_summary(load(f"{ACTOR}.ppo_micro_batch_size_per_gpu=4"), None)["passes"]["actor"]
    assert (actor["rows_per_rank"], actor["max_rows"], actor["micro_batches_per_rank"]) == (2, 4, 1)


def test_total_steps_drop_the_partial_batch():
    assert total_steps(load("trainer.total_epochs=2"), 100) == 6
    assert total_steps(load("trainer.total_training_steps=50"), 100) == 50
    dapo = f"algorithm.filter_groups.enable=true data.gen_batch_size=96 {ROLLOUT}.n=2 trainer.total_epochs=1"
    assert total_steps(load(dapo), 100) == 1
    assert total_steps(load(" ".join([dapo, *ahead("colocate_async", 1)])), 100) == 3


def test_the_plan_as_text_and_as_json():
    config = load(f"{ROLLOUT}.n=5 {ACTOR}.ppo_micro_batch_size_per_gpu=4 trainer.total_epochs=2")
    text = " ".join(describe_plan(config, 100).split())
    for fact in [
        "32 prompts x 5 = 160 sequences",
        "4 actor, 4 critic",
        "total steps 6",
        "4 x 1 10 3, of at most 4 rows",
    ]:
        assert fact in text
    assert "2 epochs" in describe_plan(config, None)
    assert json.loads(json.dumps(plan_summary(config, 100)))["total_steps"] == 6
