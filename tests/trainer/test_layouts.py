"""The result does not depend on how the batch is split: every layout against a plain implementation."""

import pytest
from transformers import AutoModelForSequenceClassification

from tests import plain
from tests.runs import ACTOR, ROLLOUT, VARIED, relative_gap
from tests.tiny import save_model
from verl_lite.registry import BUILT_IN_LOSSES

ONE_STEP = (*VARIED, "trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")


def ulysses(actor, critic, ref):
    sizes = {ACTOR: actor, "critic": critic, "actor_rollout_ref.ref": ref}
    return [f"{role}.ulysses_sequence_parallel_size={size}" for role, size in sizes.items()]


def for_both(key, value):
    return [f"{ACTOR}.{key}={value}", f"critic.{key.replace('fsdp_config', 'fsdp')}={value}"]


OFFLOAD = [*for_both("fsdp_config.param_offload", True), *for_both("fsdp_config.optimizer_offload", True)]
LAYOUTS = {
    "1": (1, []),
    "1, rows of 3": (1, for_both("ppo_micro_batch_size_per_gpu", 3)),
    "2, a cap above the share": (2, for_both("ppo_micro_batch_size_per_gpu", 64)),
    "2, budget": (2, for_both("ppo_max_token_len_per_gpu", 30)),
    "2, gathered once": (
        2,
        [*for_both("ppo_micro_batch_size_per_gpu", 3), *for_both("fsdp_config.keep_gathered", True)],
    ),
    "2, replicas": (2, for_both("fsdp_config.fsdp_size", 1)),
    "2, ulysses 2": (2, ulysses(2, 2, 2)),
    "4, rows of 2": (4, for_both("ppo_micro_batch_size", 8)),
    "4, ulysses 2": (4, [*ulysses(2, 2, 2), *for_both("ppo_max_token_len_per_gpu", 15)]),
    "4, ulysses 4": (4, ulysses(4, 4, 4)),
    "4, ulysses by role": (4, ulysses(2, 4, 1)),
    "4, hybrid and offload": (4, [*for_both("fsdp_config.fsdp_size", 2), *OFFLOAD]),
    "4, hybrid and gathered once": (
        4,
        for_both("fsdp_config", "{fsdp_size: 2, keep_gathered: true}") + for_both("ppo_max_token_len_per_gpu", 30),
    ),
}


@pytest.fixture(scope="module")
def step(train, tiny):
    return lambda *more, **how: train(*ONE_STEP, f"data.train_files={tiny.folder}/uneven.jsonl", *more, **how)


@pytest.fixture(scope="module")
def critic(tmp_path_factory):
    folder = tmp_path_factory.mktemp("critic")
    return save_model(folder, seed=1, auto_class=AutoModelForSequenceClassification, num_labels=1)


@pytest.fixture(scope="module")
def samples_on_one_worker(step):
    return [line["response_ids"] for line in step().responses()]


@pytest.mark.parametrize("layout", ["1", "2, budget", "4, rows of 2"])
def test_grpo(layout, step, tiny, samples_on_one_worker):
    run = step(*LAYOUTS[layout][1], workers=LAYOUTS[layout][0])
    lines = run.responses()
    assert [line["response_ids"] for line in lines] == samples_on_one_worker
    expected = plain.policy_gradient(tiny.model, lines, plain.grpo_advantages(lines))
    assert relative_gap(run.first_gradient(), expected) < 1e-4
    (metrics,), generated = run.metrics, sum(map(len, samples_on_one_worker))
    assert metrics["perf/generated_tokens_per_second"] == pytest.approx(generated / metrics["timing_s/gen"])
    assert metrics["perf/mfu/actor"] > 0


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ppo_with_kl_entropy_and_temperature(layout, step, tiny, critic):
    run = step(
        *("algorithm.adv_estimator=gae", "algorithm.gamma=0.9", "algorithm.lam=0.8", "algorithm.use_kl_in_reward=true"),
        *(f"{ACTOR}.use_kl_loss=true", f"{ACTOR}.kl_loss_type=kl", f"{ACTOR}.kl_loss_coef=0.3"),
        *(f"{ACTOR}.entropy_coeff=0.2", f"{ROLLOUT}.temperature=0.6"),
        *(f"critic.model.path={critic}", "critic.optim.clip_grad=1e9", *LAYOUTS[layout][1]),
        workers=LAYOUTS[layout][0],
    )
    lines, metrics = run.responses(), run.metrics[0]
    advantages, critic_gradient, values = plain.gae_and_critic_gradient(critic, lines, 0.9, 0.8)
    expected = plain.policy_gradient(tiny.model, lines, advantages, 0.6, entropy_coeff=0.2, kl_coef=0.3)
    assert relative_gap(run.first_gradient(), expected) < 1e-4
    assert relative_gap(run.first_gradient("critic"), critic_gradient) < 1e-4
    norm = sum(gradient.square().sum().item() for gradient in expected.values()) ** 0.5
    assert metrics["actor/grad_norm"] == pytest.approx(norm, rel=1e-4)
    for name in ("mean", "max", "min"):
        assert metrics[f"critic/values/{name}"] == pytest.approx(getattr(values, name)().item(), abs=1e-4)
    # Rollout, old, new and reference log-probs all agree, so all of them use the temperature.
    assert metrics["training/rollout_log_probs_diff_max"] < 1e-4
    assert max(abs(metrics[f"actor/{name}"]) for name in ("ppo_kl", "kl_loss", "reward_kl_penalty")) < 1e-5


@pytest.mark.parametrize("loss", BUILT_IN_LOSSES)
def test_every_loss_off_policy(loss, step):
    """The second and later updates have ratios away from 1, so clipping and sequence means are at work."""
    settings = [f"{ACTOR}.policy_loss.loss_mode={loss}", f"{ACTOR}.ppo_mini_batch_size=4", f"{ACTOR}.ppo_epochs=2"]
    settings += [f"{ACTOR}.clip_ratio=0.02", f"{ACTOR}.optim.lr=1e-4"]
    alone = step(*settings)
    split = step(*settings, *ulysses(2, 1, 1), f"{ACTOR}.ppo_micro_batch_size_per_gpu=3", workers=4)
    assert abs(alone.metrics[0]["actor/ppo_kl"]) > 1e-4
    assert relative_gap(split.first_gradient(), alone.first_gradient()) < 1e-4


def test_responses_with_no_advantage_are_skipped_and_the_gradient_stays(step, tiny):
    run = step("reward.custom_reward_function.name=compute_score", f"{ROLLOUT}.n=2", workers=4)
    lines = run.responses()
    advantages = plain.grpo_advantages(lines)
    assert 0 < run.metrics[0]["actor/skipped_responses"] == advantages.count(0) / len(lines)
    assert relative_gap(run.first_gradient(), plain.policy_gradient(tiny.model, lines, advantages)) < 1e-4


def test_with_no_advantage_at_all_the_optimizer_still_steps(step):
    run = step("reward.custom_reward_function.name=constant", workers=2)
    assert run.metrics[0]["actor/grad_norm"] == 0
    assert {tensor.item() for name, tensor in run.saved(1).items() if name.endswith(".step")} == {1}


def test_replicas_are_identical_after_a_step(train):
    """Each rank samples with its own replica, and the log-probs are recomputed wherever the rows land."""
    settings = (*VARIED, "trainer.total_training_steps=3")
    replicated, alone = train(*settings, f"{ACTOR}.fsdp_config.fsdp_size=1", workers=2), train(*settings)
    assert replicated.responses(3) == alone.responses(3)
    assert replicated.metrics[-1]["training/rollout_log_probs_diff_max"] < 1e-4


@pytest.mark.parametrize("workers", [1, 2])
def test_bf16_computes_over_fp32_weights(workers, step, tiny):
    run = step("trainer.precision=bf16", f"{ACTOR}.use_kl_loss=true", workers=workers)
    lines = run.responses()
    gap = relative_gap(run.first_gradient(), plain.policy_gradient(tiny.model, lines, plain.grpo_advantages(lines)))
    assert 1e-4 < gap < 0.05
    assert any((weight != weight.bfloat16()).any() for weight in run.weights(1).values())


def test_seven_validation_rows_on_four_ranks_give_seven_scores(train):
    run = train("data.val_max_samples=7", "trainer.val_only=true", workers=4)
    assert len(run.lines("validation/0.jsonl")) == 7


def test_ulysses_is_refused_where_packing_changes_the_results(train, tmp_path):
    from verl_lite import ModelError

    # PhiMoE's window is in its mask alone, so only the trial on the real weights shows that it cannot be packed.
    save_model(tmp_path, "phimoe", sliding_window=4, num_local_experts=2, initializer_range=0.1)
    assert len(train(f"actor_rollout_ref.model.path={tmp_path}", *VARIED, workers=2).metrics) == 2
    with pytest.raises(ModelError, match=r"stock forward.*Sequence parallelism cannot work"):
        train(f"actor_rollout_ref.model.path={tmp_path}", *ulysses(2, 1, 1), workers=2)


@pytest.mark.slow
def test_ulysses_on_eight_ranks(step, tmp_path):
    save_model(tmp_path, num_attention_heads=8, head_dim=16)
    run = step(f"actor_rollout_ref.model.path={tmp_path}", *ulysses(8, 1, 1), workers=8, fresh=True)
    lines = run.responses()
    assert (
        relative_gap(run.first_gradient(), plain.policy_gradient(tmp_path, lines, plain.grpo_advantages(lines))) < 1e-4
    )
