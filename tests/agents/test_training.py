"""Whole runs with several turns, on the tiny chat model."""

import re

import pytest
from transformers import AutoModelForSequenceClassification

from tests import plain
from tests.agents.chat import (
    MULTI_TURN,
    SMALL_CODE,
    USER_CODE,
    WORDS,
    environment,
    save_chat_model,
    save_secrets,
    verl_tool,
)
from tests.runs import ACTOR, ASYNC_MODES, MODEL, ROLLOUT, ahead, relative_gap
from tests.tiny import EOS
from verl_lite import ToolError
from verl_lite.episodes.router import RequestRouter
from verl_lite.report import write_report

GAP = "training/rollout_log_probs_diff_max"
ONE_STEP = ("trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
ULYSSES = [f"{role}.ulysses_sequence_parallel_size=2" for role in (ACTOR, "critic")]
LAYOUTS = {"1": (1, []), "2": (2, [f"{ACTOR}.ppo_micro_batch_size_per_gpu=3"]), "ulysses": (2, ULYSSES)}


def model_of(chat):
    return chat[0].partition("=")[2]


def reward(name):
    return [f"reward.custom_reward_function={{path: {USER_CODE}, name: {name}}}"]


@pytest.fixture(scope="module")
def samples(train, chat):
    return [line["response_ids"] for line in train(*chat, *environment("Chatty"), *ONE_STEP).responses()]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_grpo_where_a_groups_contexts_differ(layout, train, chat):
    workers, settings = LAYOUTS[layout]
    run = train(*chat, *environment("Chatty", random_start=True), *ONE_STEP, *settings, workers=workers)
    lines, (metrics,) = run.responses(), run.metrics
    expected = plain.policy_gradient(model_of(chat), lines, plain.grpo_advantages(lines))
    assert relative_gap(run.first_gradient(), expected) < 1e-4
    assert len({(line["uid"], tuple(line["prompt_ids"])) for line in lines}) > 8
    assert metrics["num_turns/min"] >= 4 and metrics[GAP] < 1e-4
    sampled = [sum(line["response_mask"]) for line in lines]
    assert (metrics["response_length/max"], metrics["perf/generated_tokens"]) == (max(sampled), sum(sampled))
    assert metrics["critic/score/mean"] == pytest.approx(metrics["reward/environment"])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ppo_with_entropy_and_kl(layout, train, chat, samples, tmp_path):
    critic = save_chat_model(tmp_path, seed=1, auto_class=AutoModelForSequenceClassification, num_labels=1)
    workers, settings = LAYOUTS[layout]
    ppo = [
        "algorithm={adv_estimator: gae, gamma: 0.9, lam: 0.8}",
        f"critic.model.path={critic}",
        "critic.optim.clip_grad=1e9",
    ]
    ppo += [f"{ACTOR}={{entropy_coeff: 0.2, use_kl_loss: true, kl_loss_coef: 0.3, kl_loss_type: kl}}"]
    run = train(*chat, *environment("Chatty"), *ONE_STEP, *ppo, *settings, workers=workers)
    lines = run.responses()
    assert [line["response_ids"] for line in lines] == samples
    advantages, critic_gradient, _ = plain.gae_and_critic_gradient(critic, lines, 0.9, 0.8)
    expected = plain.policy_gradient(model_of(chat), lines, advantages, entropy_coeff=0.2, kl_coef=0.3)
    assert relative_gap(run.first_gradient(), expected) < 1e-4
    assert relative_gap(run.first_gradient("critic"), critic_gradient) < 1e-4


@pytest.mark.parametrize("mode", ASYNC_MODES)
def test_the_asynchronous_modes(mode, train, chat, samples):
    validation = ["trainer.test_freq=4", "data.val_max_samples=4"]
    run = train(*chat, *environment("Chatty"), *ahead(mode, 2), "trainer.total_training_steps=4", *validation)
    assert run.metrics[0][GAP] < 1e-4 and run.metrics[-1]["val-aux/num_turns/min"] >= 4
    assert max(line["training/off_policy/trajectory_staleness_worst/max"] for line in run.metrics) > 0


LEARNING = [
    *("data.train_batch_size=8", f"{ROLLOUT}.n=16", f"{MODEL}.enable_gradient_checkpointing=false"),
    *("trainer.total_training_steps=60", "trainer.test_freq=60", "trainer.val_before_train=true"),
    *(f"{MULTI_TURN}.max_assistant_turns=2", f"{MULTI_TURN}.max_turn_length=1", f"{ACTOR}.entropy_coeff=0.02"),
]


@pytest.mark.long
def test_it_learns_an_answer_that_is_only_in_an_observation(train, chat):
    scores = [
        line.get("val-core/secret/reward/mean@1") for line in train(*chat, *environment("Riddle"), *LEARNING).metrics
    ]
    assert scores[0] <= 0.25 and scores[-1] >= 0.9


@pytest.mark.long
def test_it_learns_to_make_a_call_and_to_use_its_result(train, chat, tmp_path):
    metrics = train(*chat, *verl_tool(tmp_path), *reward("said_the_secret"), *LEARNING).metrics
    assert metrics[0]["val-core/secret/acc/mean@1"] <= 0.25 and metrics[-1]["val-core/secret/acc/mean@1"] >= 0.9
    assert metrics[1]["tools/call_frequency"] < 0.3 and metrics[-1]["tools/call_frequency"] > 0.9


def test_what_the_reward_the_dumps_and_the_report_get(train, chat, tmp_path, capsys):
    rows = save_secrets(tmp_path / "rows.jsonl", environment=["Riddle", None])
    settings = [*verl_tool(tmp_path), f"{MULTI_TURN}.environment.path={USER_CODE}", *reward("report")]
    run = train(*chat, *settings, f"data.train_files={rows}", f"{ROLLOUT}.n=8")
    assert "not added to the score" in capsys.readouterr().out
    lines = run.responses()
    for line in lines:
        roles = [message["role"] for message in line["messages"]]
        assert line["score"] == 2 + line.get("environment", 0) and line["roles"] == roles
        assert line["tool_rewards"].count(0.25) >= (line["looks"] or 0) and line["num_turns"] == 2 * roles.count(
            "assistant"
        )
        sampled = [WORDS[id] for id, counts in zip(line["response_ids"], line["response_mask"], strict=True) if counts]
        assert line["seen"].split() == [word for word in sampled if not re.fullmatch(r"<\w+>", word)]
        assert line["response_mask"][-1] and line["finish_reason"] in ("stop", "length")
    assert any(line["looks"] for line in lines) and {"environment" in line for line in lines} == {True, False}
    assert run.metrics[0]["tools/call_frequency"] > 0 < run.metrics[0]["timing_s/agent_loop/tool_calls/max"]
    assert run.metrics[0]["tools/look/depth"] >= 1
    assert 0 < run.metrics[0]["episodes/max_turn_length_ratio"] <= run.metrics[0]["response_length/clip_ratio"]
    turns = [turn for sample in run.lines("samples.jsonl") for turn in sample["turns"]]
    assert write_report([run.folder]).read_text().count("<small>assistant") == [turn["role"] for turn in turns].count(
        "assistant"
    )


def test_a_run_that_never_calls_a_tool_warns(train, chat, tmp_path):
    run = train(*chat, f"{MULTI_TURN}={{function_tool_path: {USER_CODE}, format: shout}}")
    assert sum("No tool has been called" in event["message"] for event in run.events("warning")) == 1


def test_a_run_whose_tool_always_fails_stops_before_it_trains(train, chat, tmp_path):
    settings = f"{MULTI_TURN}={{function_tool_path: {SMALL_CODE}, format: always, max_assistant_turns: 2}}"
    with pytest.raises(ToolError, match=r"(?s)look failed in 32 of its last 32 calls.*The service is down") as caught:
        train(*chat, settings, *ONE_STEP, folder=tmp_path)
    assert caught.value.failure.step == 1 and not list(tmp_path.glob("global_step_*"))


def test_a_hung_environment_fails_the_run_or_is_left_out(train, chat, tmp_path):
    rows = save_secrets(tmp_path / "rows.jsonl", 8, environment=["Riddle"] * 7 + ["Hangs"])
    settings = [*chat, *environment("Riddle"), f"data.train_files={rows}", f"{MULTI_TURN}.timeout_s=1", *ONE_STEP]
    with pytest.raises(ToolError, match=r"(?s)Hangs.step was still running.*in misbehave.*row 8") as caught:
        train(*settings, fresh=True)
    assert (caught.value.failure.step, caught.value.exit_code) == (1, 3)
    run = train(*settings, f"{MULTI_TURN}.on_error=skip", "algorithm.adv_estimator=remax")
    assert (run.metrics[0]["episodes/skipped"], len(run.responses())) == (4, 28)


def test_stop_strings_in_a_single_turn(train):
    free, stopped = (
        train("data.max_response_length=40", "trainer.total_training_steps=1", *more).responses()
        for more in ([], [f"{ROLLOUT}.stop=['a b', c]"])
    )
    for whole, line in zip(free, stopped, strict=True):
        ids = whole["response_ids"]
        end = next((at + 1 for at, id in enumerate(ids) if id == 5 or ids[at - 1 : at + 1] == [3, 4]), len(ids))
        assert line["response_ids"] == ids[:end] and line["response_mask"] == [1] * end
        assert line["finish_reason"] == ("stop" if end < 40 or ids[-1] == EOS else "length")
    assert free != stopped


def test_episodes_do_not_wait_for_each_other_and_stay_with_their_engine(train, chat, tmp_path, monkeypatch):
    sent, orders = [], RequestRouter.orders
    monkeypatch.setattr(RequestRouter, "orders", lambda *given: sent.append(found := orders(*given)) or found)
    rows = f"data.train_files={save_secrets(tmp_path / 'rows.jsonl', 8)}"
    run = train(*chat, *environment("Waits", flag=tmp_path / "flag"), rows, *ONE_STEP, f"{ROLLOUT}.n=2", workers=2)
    assert run.metrics[0]["num_turns/min"] == 6
    by_engine = [[request for call in sent if engine in call for request in call[engine].added] for engine in (0, 1)]
    for requests in by_engine:
        assert requests and all(request.keep_cache for request in requests)
        first = min(len(request.prompt) for request in requests)
        assert len(requests) == 3 * sum(len(request.prompt) == first for request in requests)
