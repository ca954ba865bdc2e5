import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from verl_lite import registry
from verl_lite.config.loading import load_config
from verl_lite.config.plan import make_plan
from verl_lite.config.rules import check_rules, find_violations
from verl_lite.config.schema import Config
from verl_lite.config.violations import preferred_fix
from verl_lite.errors import ConfigError

ACTOR, ROLLOUT, REF = (f"actor_rollout_ref.{role}" for role in ("actor", "rollout", "ref"))
SP = "ulysses_sequence_parallel_size"
EIGHT = "trainer.n_gpus_per_node=8"
GRPO = f"algorithm.adv_estimator=grpo {ROLLOUT}.n=4"
REWARD_MODEL = "reward.reward_model.enable=true reward.reward_model.model_path=rm"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"


def refusal(overrides):
    with pytest.raises(ConfigError) as error:
        load_config(overrides.split())
    return str(error.value)


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        (f"{EIGHT} {ROLLOUT}.log_prob_micro_batch_size=4", "4 % 8 = 4"),
        (f"{EIGHT} {ACTOR}.ppo_micro_batch_size=12 {ACTOR}.{SP}=2", "12 % 8 = 4"),
        (f"{EIGHT} {ACTOR}.use_kl_loss=true {REF}.log_prob_micro_batch_size=0", "not positive"),
        (f"{EIGHT} critic.ppo_micro_batch_size=4", "4 % 8 = 4"),
        (f"{EIGHT} critic.forward_micro_batch_size=20", "20 % 8 = 4"),
        (f"{EIGHT} {REWARD_MODEL} reward.reward_model.micro_batch_size=9", "9 % 8 = 1"),
        (f"{ACTOR}.{SP}=4 {ACTOR}.ppo_micro_batch_size=2", "2 % 4 = 2"),
        (f"{ACTOR}.ppo_micro_batch_size_per_gpu=-2", "not positive"),
        (f"{ACTOR}.ppo_micro_batch_size_per_gpu=2 {ACTOR}.ppo_micro_batch_size=2", "only one"),
        (f"{EIGHT} {ACTOR}.{SP}=3 {ACTOR}.use_kl_loss=true", "8 % 3 = 2"),
        (f"trainer.device=cpu critic.{SP}=2", "1 % 2 = 1"),
        (f"{EIGHT} {ROLLOUT}.tensor_model_parallel_size=16", "8 % 16 = 8"),
        (f"{EIGHT} {ACTOR}.fsdp_config.fsdp_size=6", "8 % 6 = 2"),
        ("critic.fsdp.fsdp_size=0", "neither positive nor -1"),
        ("data.train_batch_size=64", "larger than"),
        (f"{ACTOR}.ppo_mini_batch_size=100", "1024 % 100 = 24"),
        (f"{EIGHT} {ACTOR}.{SP}=4 {ACTOR}.ppo_mini_batch_size=1", "1 % 2 = 1"),
        ("trainer.n_gpus_per_node=3", "becomes a multiple of 3"),
        ("data.max_response_length=16000", "cannot hold the longest sequence, 16512"),
        ("algorithm.adv_estimator=grpo", "a group of 1 has no baseline"),
        ("algorithm.adv_estimator=rloo", "a group of 1 has no baseline"),
        ("algorithm.filter_groups.enable=true", "filter_groups"),
        ("algorithm.adv_estimator=GRPO", "algorithm.adv_estimator=grpo"),
        (f"{ACTOR}.policy_loss.loss_mode=vanila", "loss_mode=vanilla"),
        (f"{GRPO} {ROLLOUT}.temperature=0 {ROLLOUT}.do_sample=false", "greedy"),
        (f"algorithm.adv_estimator=remax {ROLLOUT}.temperature=0", "greedy"),
        (f"{EIGHT} {ROLLOUT}.name=hf {ROLLOUT}.tensor_model_parallel_size=2", "tensor_model_parallel_size=1"),
        (f"{ROLLOUT}.max_model_len=1000", "max_model_len=1024"),
        ("trainer.resume_mode=resume_path", "resume_from_path"),
        (f"{OVERLONG}.enable=true", "0 is not between"),
        (f"{OVERLONG}.enable=true {OVERLONG}.len=513", "513 is not between"),
        ("data.gen_batch_size=2048", "filter_groups"),
        ("data.train_max_samples=10 data.val_max_samples=0", "do not fill one batch"),
        ("trainer.best_checkpoint_metric=acc", "test_freq"),
        ("trainer.best_checkpoint_metric=acc data.val_files=[]", "needs validation"),
    ],
)
def test_a_refusal_explains_itself_and_its_suggestions_pass(overrides, told):
    message = refusal(overrides)
    assert told in message
    first_choices = re.findall(r"^    use  (.*)", message, re.MULTILINE)
    assert first_choices
    load_config(" ".join([overrides, *first_choices]).split())
    if len(first_choices) > 1:
        load_config([*overrides.split(), *message.rpartition("add: ")[2].split()])
    else:
        for alternative in re.findall(r"^     or  (.*)", message, re.MULTILINE):
            load_config(f"{overrides} {alternative}".split())


@pytest.mark.parametrize(
    ("overrides", "told"),
    [
        ("reward.reward_model.enable=true", "model_path"),
        ("trainer.val_only=true data.val_files=null", "nothing to validate"),
        ("data.train_files=[]", "no file"),
        (f"{ACTOR}.policy_loss.loss_mode=gvpo", "external_lib"),
    ],
)
def test_a_refusal_that_needs_the_users_choice(overrides, told):
    assert told in refusal(overrides)


@pytest.mark.parametrize(
    "overrides",
    [
        f"{EIGHT} {GRPO} critic.ppo_micro_batch_size=3 critic.{SP}=5 {REF}.log_prob_micro_batch_size=3",
        f"{EIGHT} reward.reward_model.micro_batch_size=3",
        f"{ACTOR}.ppo_micro_batch_size=1 {ROLLOUT}.log_prob_micro_batch_size=1 {ACTOR}.ppo_max_token_len_per_gpu=1",
        f"{EIGHT} {ACTOR}.{SP}=4 {ACTOR}.ppo_max_token_len_per_gpu=256",
        "algorithm.adv_estimator=mine actor_rollout_ref.model.external_lib=my_module",
        f"{GRPO} algorithm.filter_groups.enable=true data.gen_batch_size=2048",
    ],
)
def test_accepted(overrides):
    check_rules(load_config(overrides.split()))


def test_a_registered_name_is_accepted(monkeypatch):
    monkeypatch.setitem(registry.estimators, "mine", print)
    assert load_config(["algorithm.adv_estimator=mine"]).algorithm.adv_estimator == "mine"


def test_rules_on_the_world_size_wait_until_it_is_known():
    config = load_config([f"{ACTOR}.{SP}=4", f"{ROLLOUT}.tensor_model_parallel_size=2", "trainer.nnodes=3"])
    check_rules(config.with_values({"trainer.nnodes": 1, "trainer.n_gpus_per_node": 4}))
    with pytest.raises(ConfigError, match="6 % 4 = 2"):
        check_rules(config.with_values({"trainer.n_gpus_per_node": 2}))


SIZES = st.sampled_from([1, 1, 1, 2, 2, 3, 4, 8])
BATCHES = st.sampled_from([8, 16, 24, 48]) | st.integers(1, 50)
MICRO_SIZES = st.none() | st.sampled_from([8, 24, 48]) | st.integers(-1, 20)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(SIZES, SIZES, SIZES, SIZES, st.just(48) | BATCHES, BATCHES, MICRO_SIZES, st.sampled_from([None, None, 0, 3]))
def test_a_config_is_accepted_exactly_when_it_keeps_the_documented_rules(
    world, actor_sp, critic_sp, n, batch, mini, micro, local_micro
):
    config = Config().with_values(
        {
            "trainer.n_gpus_per_node": world,
            f"{ACTOR}.{SP}": actor_sp,
            f"critic.{SP}": critic_sp,
            f"{ROLLOUT}.n": n,
            "data.train_batch_size": batch,
            f"{ACTOR}.ppo_mini_batch_size": mini,
            "critic.ppo_mini_batch_size": mini,
            f"{ACTOR}.ppo_micro_batch_size": micro,
            f"{ACTOR}.ppo_micro_batch_size_per_gpu": local_micro,
            "critic.forward_micro_batch_size": micro,
        }
    )
    keeps_the_rules = (
        all(world % sp == 0 and mini * n % (world // sp) == 0 for sp in (actor_sp, critic_sp))
        and batch % mini == 0
        and (micro is None or (micro > 0 and micro % world == 0 and local_micro is None))
        and local_micro != 0
    )
    violations = find_violations(config)
    assert (not violations) == keeps_the_rules

    config = config.with_values(preferred_fix(violations))
    check_rules(config)
    plan = make_plan(config)
    for name, one in plan.passes.items():
        assert one.data_parallel * one.sequence_parallel == world
        assert (one.max_rows is None) != (one.max_tokens is None)
        assert (one.max_rows or one.max_tokens) > 0
        updates = {"actor": plan.actor_updates, "critic": plan.critic_updates}.get(name, 1)
        assert one.rows_per_rank * one.data_parallel * updates == plan.sequences
