"""No key that changes results is ignored: each is set in a real run, which must then end somewhere else."""

import random

import pytest

from tests.runs import ACTOR, ROLLOUT, VARIED
from verl_lite import ConfigError, load_config
from verl_lite.config.keys import FIELDS
from verl_lite.registry import BUILT_IN_ESTIMATORS, BUILT_IN_LOSSES

CORRECTION, OVERLONG = "algorithm.rollout_correction", "reward.reward_kwargs.overlong_buffer_cfg"
# Later updates of a step are off-policy, so that the clips are at work.
GRPO = (*VARIED, f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.optim.lr=3e-3", "trainer.total_training_steps=3")
PPO = ("algorithm.adv_estimator=gae", "critic.optim.lr=3e-3")
KL_REWARD = ("algorithm.use_kl_in_reward=true", "algorithm.kl_ctrl.kl_coef=0.1")
ADAPTIVE = (*KL_REWARD, "algorithm.kl_ctrl.type=adaptive", "algorithm.kl_ctrl.horizon=50")
FILTERED = ("reward.custom_reward_function.name=compute_score", "algorithm.filter_groups.enable=true")
WEIGHTED = (f"{CORRECTION}.rollout_is=token", f"{CORRECTION}.rollout_is_threshold=0.5")
BYPASS = (*WEIGHTED, f"{CORRECTION}.bypass_mode=true")
REJECTING = (*BYPASS, f"{CORRECTION}.rollout_rs=token_k1", f"{CORRECTION}.rollout_rs_threshold=1.05")
PENALISED = (f"{OVERLONG}.enable=true", f"{OVERLONG}.len=3")
LOSS = f"{ACTOR}.policy_loss"
GDPO = (
    "reward.custom_reward_function.name=in_parts",
    "algorithm={adv_estimator: gdpo, gdpo_reward_keys: [acc, words]}",
)
CLIP_COV = (f"{LOSS}={{loss_mode: clip_cov, clip_cov_ratio: 1, clip_cov_lb: 0}}",)
KL_COV = (f"{LOSS}={{loss_mode: kl_cov, kl_cov_ratio: 0.5}}",)


def optimizer_changes(role, on):
    plain = ["lr=1e-3", "betas=[0.5,0.6]", "weight_decay=5", "clip_grad=0.01", "lr_warmup_steps=2"]
    plain += ["lr_warmup_steps_ratio=0.7", "lr_scheduler_type=cosine"]
    cosine = (*on, f"{role}.optim.lr_scheduler_type=cosine")
    return [(on, f"{role}.optim.{change}") for change in plain] + [
        (cosine, f"{role}.optim.{change}") for change in ("min_lr_ratio=0.5", "num_cycles=1")
    ]


def each(on, section, *changes):
    return [(on, f"{section}.{change}") for change in changes]


UPDATES = ("ppo_mini_batch_size=8", "ppo_epochs=2", "shuffle=true", "loss_agg_mode=seq-mean-token-mean")
# (What the key needs in order to matter, the change.)
CHANGES = [
    *each((), "algorithm", *(f"adv_estimator={name}" for name in BUILT_IN_ESTIMATORS if name not in ("grpo", "gdpo"))),
    *each(GDPO, "algorithm", "adv_estimator=grpo", "gdpo_reward_keys=[words,words]", "gdpo_reward_weights=[1,9]"),
    *each(CLIP_COV, LOSS, "clip_cov_ratio=0.01", "clip_cov_lb=0.3", "clip_cov_ub=0.1"),
    *each(KL_COV, LOSS, "kl_cov_ratio=0.1", "ppo_kl_coef=5"),
    *each((), ACTOR, *(f"policy_loss.loss_mode={name}" for name in BUILT_IN_LOSSES if name != "vanilla")),
    *each((), "algorithm", "norm_adv_by_std_in_grpo=false", "use_kl_in_reward=true"),
    *each(PPO, "algorithm", "gamma=0.5", "lam=0.5"),
    *each(KL_REWARD, "algorithm", "kl_penalty=mse", "kl_ctrl.kl_coef=0.5"),
    *each(ADAPTIVE, "algorithm.kl_ctrl", "type=fixed", "target_kl=100", "horizon=10"),
    *each(FILTERED, "algorithm.filter_groups", "enable=false"),
    *each((*FILTERED, *PENALISED), "algorithm.filter_groups", "metric=score"),
    *each(FILTERED, "data", "gen_batch_size=20"),
    *each(WEIGHTED, CORRECTION, "rollout_is=null", "rollout_is_threshold=0.2", "rollout_is_batch_normalize=true"),
    *each(BYPASS, CORRECTION, "bypass_mode=false", "loss_type=reinforce"),
    *each(REJECTING, CORRECTION, "rollout_rs=null", "rollout_rs_threshold=1.5"),
    *each(PENALISED, OVERLONG, "enable=false", "len=5", "penalty_factor=0.1"),
    *each(PENALISED, "reward.reward_kwargs", "max_resp_len=5"),
    *each((), ACTOR, *UPDATES, "entropy_coeff=0.1", "use_kl_loss=true"),
    *each((), ACTOR, "clip_ratio=0.05", "clip_ratio_low=0.05", "clip_ratio_high=0.05", "clip_ratio_c=1.01"),
    *each((f"{ACTOR}.policy_loss.loss_mode=sapo",), ACTOR, "tau_pos=3", "tau_neg=3"),
    *each((f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm",), ACTOR, "loss_scale_factor=100"),
    *each((f"{ACTOR}.use_kl_loss=true",), ACTOR, "kl_loss_coef=1", "kl_loss_type=abs"),
    *each((), ROLLOUT, "n=3", "temperature=0.5", "top_k=3", "top_p=0.5", "min_p=0.8", "ignore_eos=true"),
    *each(PPO, ROLLOUT, "do_sample=false"),
    *each(PPO, "critic", *UPDATES, "cliprange_value=0.001"),
    *each(PPO, "trainer", "critic_warmup=2"),
    *each((), "trainer", "seed=2"),
    *each((), "data", "shuffle=false", "seed=2"),
    *optimizer_changes(ACTOR, ()),
    *optimizer_changes("critic", PPO),
]
# These decide only how the work is cut up and kept, or when to give up.
NOT_THE_RESULT = (
    "compile",
    "micro_batch",
    "dynamic_bsz",
    "max_token_len",
    "ulysses",
    "expert_parallel",
    "fsdp",
    "checkpoint",
    "max_num_gen_batches",
)
OF_PLUGINS = ("adv_kwargs", "loss_kwargs", "extra_passes")  # test_plugins.py tries these.
# tests/models and tests/pictures try these, since this model has no router and no tower.
OF_OTHER_MODELS = ("router_aux_loss_coef", "router_replay", "freeze_vision_tower")


@pytest.fixture(scope="module")
def outcome(train):
    known = {}

    def get(*settings):
        if settings not in known:
            last = train(*GRPO, *settings).metrics[-1]
            known[settings] = (last["actor/grad_norm"], last.get("critic/grad_norm"))
        return known[settings]

    return get


def test_the_same_settings_give_the_same_outcome(outcome):
    assert outcome(*PPO) == outcome(*PPO, "trainer.experiment_name=again")


@pytest.mark.parametrize(("needs", "change"), CHANGES, ids=[change for _, change in CHANGES])
def test_a_key_changes_the_result(needs, change, outcome):
    assert outcome(*needs, change) != pytest.approx(outcome(*needs), rel=1e-5)


def test_every_key_of_the_algorithm_and_the_updates_is_tried():
    keys = {key for key in FIELDS if key.startswith(("algorithm.", f"{ACTOR}.", "critic.", "reward.reward_kwargs."))}
    left_out = (*NOT_THE_RESULT, *OF_PLUGINS, *OF_OTHER_MODELS, "critic.model.")
    keys = {key for key in keys if not any(word in key for word in left_out)}
    assert keys - {change.partition("=")[0] for _, change in CHANGES} == set()


def test_a_seeded_sample_of_accepted_batch_sizes_trains_a_step(train, tiny, tmp_path):
    draw, trained = random.Random(0), 0
    while trained < 8:
        workers, prompts = draw.choice([1, 2, 4]), draw.randint(1, 12)
        settings = [
            *(f"data.train_batch_size={prompts}", f"{ACTOR}.ppo_mini_batch_size={draw.randint(1, prompts)}"),
            *(f"{ROLLOUT}.n={draw.randint(1, 5)}", f"{ACTOR}.ulysses_sequence_parallel_size={draw.randint(1, 4)}"),
            f"{ACTOR}.ppo_micro_batch_size{draw.choice(['', '_per_gpu'])}={draw.randint(0, 8)}",
            f"{ROLLOUT}.log_prob_micro_batch_size={workers * draw.randint(0, 3)}",
        ]
        try:
            load_config(tiny.overrides(tmp_path, f"trainer.n_gpus_per_node={workers}", *settings))
        except ConfigError:
            continue
        (line,) = train(*VARIED, *settings, "trainer.total_training_steps=1", workers=workers).metrics
        assert line["actor/skipped_updates"] == 0 and line["training/rollout_log_probs_diff_max"] < 1e-4
        trained += 1
