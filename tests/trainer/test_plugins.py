"""Plug-ins with hyperparameters and inputs of their own; GDPO; and the covariance losses."""

import json
import sys

import numpy as np
import pytest
import torch
import yaml

from tests import plain
from tests.runs import ACTOR, MODEL, VARIED, relative_gap
from tests.tiny import save_model
from verl_lite import ConfigError, RewardError, load_config, registry
from verl_lite.algorithms.covariance import choose_tokens
from verl_lite.config.roles import ActorConfig
from verl_lite.preflight.plugins import settle_plugins

ONE_STEP = (*VARIED, "trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
IN_PARTS = "reward.custom_reward_function.name=in_parts"
OWN = [f"{MODEL}.external_lib=tests.trainer.own_algorithms", "algorithm.adv_estimator=curious", IN_PARTS]
LOSS = f"{ACTOR}.policy_loss"


def outputs_of(model, lines):
    return [plain.log_probs_and_entropy(model, line["prompt_ids"], line["response_ids"]) for line in lines]


def test_an_estimator_and_a_loss_that_read_everything(train, tiny, tmp_path):
    rows = [json.loads(line) for line in (tiny.folder / "val.jsonl").read_text().splitlines()]
    (tmp_path / "rows.jsonl").write_text(
        "".join(json.dumps(row | {"level": str(ord(row["prompt"][0]) % 5)}) + "\n" for row in rows)
    )
    settings = [f"data.train_files={tmp_path}/rows.jsonl", "+algorithm.adv_kwargs.scale=2"]
    settings += [
        f"{LOSS}={{loss_mode: weighted, loss_kwargs: {{beta: 0.3}}}}",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=3",
    ]
    reference = save_model(tmp_path / "reference", seed=5)
    run = train(*ONE_STEP, *OWN, *settings, f"actor_rollout_ref.ref.model.path={reference}", workers=2)
    lines, model, total = run.responses(), plain.load(tiny.model), 0
    pairs = zip(lines, outputs_of(model, lines), outputs_of(plain.load(reference), lines), strict=True)
    for line, (log_probs, entropy), (theirs, _) in pairs:
        advantage = 2 * (line["words"] + 0.5 * (entropy.sum() - theirs.sum()).detach() + 1)
        terms = -advantage * log_probs * (ord(line["input"][0]) % 5) - 0.3 * line["words"] * entropy
        total += (terms + (log_probs - theirs.detach()).square()).sum()
    expected = plain.gradient_of(model, total / sum(len(line["response_ids"]) for line in lines))
    assert relative_gap(run.first_gradient(), expected) < 1e-4 and run.metrics[0]["actor/drift"] > 0.01
    assert yaml.safe_load((run.folder / "config.yaml").read_text())["algorithm"]["adv_kwargs"] == {
        "bonus": 0.5,
        "scale": 2,
    }


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("algorithm.adv_kwargs.bonsu=1", r"(?s)curious takes bonus, scale.*adv_kwargs.bonsu"),
        ("algorithm.adv_kwargs.bonus=-1", "greater than or equal to 0"),
        ("algorithm.adv_kwargs.scale=big", "valid number"),
        (f"{LOSS}.loss_mode=weighted", "loss_kwargs.beta: Field required"),
        (f"{LOSS}.loss_kwargs.beta=1", "vanilla takes no hyperparameters"),
    ],
)
def test_a_wrong_hyperparameter_is_refused(setting, expected, train):
    with pytest.raises(ConfigError, match=expected):
        train(*OWN, setting)


def test_gdpo(train, tiny):
    settings = [
        "algorithm={adv_estimator: gdpo, gdpo_reward_keys: [acc, words], gdpo_reward_weights: [1, 0.5]}",
        IN_PARTS,
    ]
    lines = (run := train(*ONE_STEP, *settings, "reward.reward_manager.name=gdpo")).responses()
    acc, words = (
        plain.grpo_advantages([line | {"score": float(line[key])} for line in lines]) for key in ("acc", "words")
    )
    total = np.array(acc) + 0.5 * np.array(words)
    by_token = np.repeat(total, [len(line["response_ids"]) for line in lines])
    expected = plain.policy_gradient(tiny.model, lines, ((total - by_token.mean()) / by_token.std(ddof=1)).tolist())
    assert relative_gap(run.first_gradient(), expected) < 1e-4
    with pytest.raises(ConfigError, match="gdpo_reward_keys"):
        train("algorithm.adv_estimator=gdpo")
    with pytest.raises(RewardError, match=r"reads 'wrods'.*words"):
        train(*settings, "algorithm.gdpo_reward_keys=[acc,wrods]")


@pytest.mark.parametrize("mode", ["kl_cov", "clip_cov"])
def test_the_covariance_losses_choose_over_the_whole_mini_batch(mode, train, tiny):
    """The second pass is checked, because in the first the ratio is 1. With no momentum, AdamW keeps its gradient."""
    keys = (
        f"loss_mode: {mode}, kl_cov_ratio: 0.1, ppo_kl_coef: 2, clip_cov_ratio: 1, clip_cov_lb: 0.05, clip_cov_ub: 0.4"
    )
    settings = [
        *ONE_STEP,
        f"{LOSS}={{{keys}}}",
        f"{ACTOR}.optim.betas=[0,0.9]",
        f"{ACTOR}.ppo_micro_batch_size_per_gpu=3",
    ]
    once, twice = (train(*settings, f"{ACTOR}.ppo_epochs={epochs}", workers=2) for epochs in (1, 2))
    lines, model = twice.responses(), plain.load(tiny.model)
    old = torch.cat([log_probs.detach() for log_probs, _ in outputs_of(model, lines)])
    model.load_state_dict(once.weights(1))
    new = torch.cat([log_probs for log_probs, _ in outputs_of(model, lines)])
    lengths = torch.tensor([len(line["response_ids"]) for line in lines])
    advantages, ratio = torch.tensor(plain.grpo_advantages(lines)).repeat_interleave(lengths), (new - old).exp()
    covariance, terms = (advantages - advantages.mean()) * (new - new.mean()).detach(), -advantages * ratio
    if mode == "kl_cov":
        chosen = covariance >= covariance.topk(len(new) // 10).values[-1]
        terms = terms + 2 * (new - old).abs() * chosen
    else:
        clipped = -advantages * ratio.clamp(0.8, 1.2)
        chosen = (clipped <= terms) & (covariance > 0.05) & (covariance < 0.4)
        terms = torch.maximum(terms, clipped) * ~chosen
    assert 3 < chosen.sum() < len(new) / 2
    gradient = {name: tenfold / 10 for name, tenfold in twice.first_gradient().items()}
    assert relative_gap(gradient, plain.gradient_of(model, terms.mean())) < 1e-4


@pytest.mark.parametrize(("share", "count"), [(0.0002, 1), (0.05, 5)])
def test_clip_cov_leaves_out_its_share_of_the_candidates(share, count):
    values, config = (
        np.linspace(-3, 3, 100),
        ActorConfig(policy_loss={"loss_mode": "clip_cov", "clip_cov_ratio": share}),
    )
    chosen = choose_tokens(values, values, values, config, np.random.default_rng(0))
    assert chosen.sum() == count and ((values[chosen] ** 2 > 1) & (values[chosen] ** 2 < 5)).all()


def test_a_trace_for_each_rank(train):
    run = train("global_profiler.steps=[2]", workers=2)
    assert sorted(path.name for path in (run.folder / "profile").iterdir()) == [
        "step_2_rank_0.json",
        "step_2_rank_1.json",
    ]
    names = {
        event.get("name")
        for event in json.loads((run.folder / "profile/step_2_rank_1.json").read_text())["traceEvents"]
    }
    assert {"Actor.update", "aten::mm"} <= names


def test_a_plugins_recorded_defaults_load_again(monkeypatch):
    monkeypatch.setitem(registry.policy_losses, "mine", None)

    @registry.register_policy_loss("mine")
    def mine(inputs, config, cap: float = float("inf"), flag=False): ...

    first = settle_plugins(load_config([f"{LOSS}.loss_mode=mine"]))
    assert first.actor_rollout_ref.actor.policy_loss.loss_kwargs == {"cap": float("inf"), "flag": False}
    assert settle_plugins(first) == first
    with pytest.raises(ConfigError, match="valid boolean"):
        settle_plugins(first.with_values({f"{LOSS}.loss_kwargs.flag": "flase"}))


def test_a_library_is_found_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "beside_me.py").write_text("import verl_lite\nverl_lite.register_adv_est('near')(lambda a, b, k=2: 0)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [entry for entry in sys.path if entry])
    config = settle_plugins(load_config([f"{MODEL}.external_lib=beside_me", "algorithm.adv_estimator=near"]))
    assert registry.estimators.pop("near") and config.algorithm.adv_kwargs == {"k": 2}
