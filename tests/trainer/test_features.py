"""Reward models, DAPO, ReMax, importance sampling and users' own algorithms, each against what it must compute."""

from collections import defaultdict

import pytest
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from tests import plain
from tests.runs import ACTOR, MODEL, ROLLOUT, VARIED, relative_gap
from tests.tiny import WORDS, save_model
from verl_lite import RewardError, register_policy_loss

ONE_STEP = ("trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
REWARD_MODEL = "reward.reward_model"


def assert_gradient(run, tiny, advantages):
    assert relative_gap(run.first_gradient(), plain.policy_gradient(tiny.model, run.responses(), advantages)) < 1e-4


def test_an_estimator_and_a_loss_from_a_module(train, tiny):
    own = ["algorithm.adv_estimator=raw_score", f"{ACTOR}.policy_loss.loss_mode=doubled"]
    run = train(*ONE_STEP, *VARIED, *own, f"{MODEL}.external_lib=tests.trainer.own_algorithms", workers=2)
    assert_gradient(run, tiny, [2 * line["score"] for line in run.responses()])
    assert 0 < run.metrics[0]["actor/confidence"] < 1


def test_a_loss_that_only_the_driver_registered_reaches_the_workers(train, tiny):
    @register_policy_loss("imitate")
    def imitate(inputs, config):
        return -inputs.log_probs, {}

    settings = ["reward.custom_reward_function.name=constant", f"{ACTOR}.policy_loss.loss_mode=imitate"]
    assert_gradient(train(*ONE_STEP, *settings, workers=2), tiny, [1] * 32)


def test_remax_subtracts_the_greedy_responses_score(train, tiny):
    run, model, rewards = train(*ONE_STEP, *VARIED, "algorithm.adv_estimator=remax"), plain.load(tiny.model), {}
    exec((tiny.folder / "rewards.py").read_text(), rewards)

    def greedy_score(prompt):
        tokens = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :]
        return rewards["varied"](" ".join(WORDS[token] for token in tokens if token > 1))

    assert_gradient(run, tiny, [line["score"] - greedy_score(line["prompt_ids"]) for line in run.responses()])


@pytest.mark.parametrize("level", ["token", "sequence"])
def test_importance_weights_are_truncated(level, train, tiny):
    """The two sides agree here, so every ratio is 1."""
    correction = f"algorithm.rollout_correction={{rollout_is: {level}, rollout_is_threshold: 0.25}}"
    run = train(*ONE_STEP, *VARIED, correction)
    assert_gradient(run, tiny, [0.25 * advantage for advantage in plain.grpo_advantages(run.responses())])


def test_dynamic_sampling_fills_the_step_with_groups_that_vary(train, tiny):
    run = train(*ONE_STEP, f"{ROLLOUT}.n=2", "algorithm.filter_groups.enable=true", workers=2)
    scores = defaultdict(set)
    for line in run.responses():
        scores[line["uid"]].add(line["score"])
    assert [len(group) for group in scores.values()] == [2] * 8
    assert run.metrics[0]["train/num_gen_batches"] > 1
    assert_gradient(run, tiny, plain.grpo_advantages(run.responses()))


def test_dynamic_sampling_gives_up_after_its_tries(train):
    filtered = "algorithm.filter_groups={enable: true, max_num_gen_batches: 3}"
    with pytest.raises(RewardError, match="After 3 tries, only 0 of the 8 groups"):
        train("reward.custom_reward_function.name=constant", filtered)


def test_the_overlong_penalty_shapes_training_and_not_validation(train):
    overlong = "reward.reward_kwargs.overlong_buffer_cfg={enable: true, len: 4, penalty_factor: 2}"
    run = train(*VARIED, "reward.custom_reward_function.name=constant", overlong, "trainer.test_freq=1")
    for line in run.responses():
        assert line["score"] == pytest.approx(0.35 - max(len(line["response_ids"]) - 2, 0) / 2)
    assert {line["score"] for line in run.lines("validation/1.jsonl")} == {0.35}


@pytest.mark.parametrize(("workers", "with_rule"), [(1, False), (2, True)])
def test_a_reward_model_scores_with_its_own_template(workers, with_rule, train, tmp_path):
    save_model(tmp_path, seed=3, auto_class=AutoModelForSequenceClassification, num_labels=3)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    tokenizer.chat_template = "{% for message in messages %}g {{ message.content }} f {% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    settings = [f"{REWARD_MODEL}.enable=true", f"{REWARD_MODEL}.model_path={tmp_path}", f"{REWARD_MODEL}.label=1"]
    settings += [f"{REWARD_MODEL}.add_rule_reward={with_rule}", "reward.custom_reward_function.name=constant"]
    classifier = plain.load(tmp_path, AutoModelForSequenceClassification)
    for line in train(*settings, workers=workers).responses():
        logits = classifier(torch.tensor([tokenizer.encode(f"g {line['input']} f g {line['output']} f")])).logits
        assert line["score"] == pytest.approx(logits[0, 1].item() + 0.35 * with_rule, abs=1e-4)


def test_the_actor_waits_for_the_critics_warm_up(train):
    run = train("algorithm.adv_estimator=gae", "trainer.critic_warmup=3", "trainer.total_training_steps=3")
    assert ["actor/grad_norm" in line for line in run.metrics] == [False, False, True]
    assert all(line["critic/grad_norm"] > 0 for line in run.metrics)
