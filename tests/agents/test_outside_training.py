"""Whole runs with agents that know nothing of the trainer."""

import json
import os
import signal
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

from tests import plain
from tests.agents.chat import MULTI_TURN, environment, save_chat_model, save_secrets
from tests.agents.test_outside import PLAIN
from tests.planted import plant
from tests.runs import ACTOR, MODEL, ROOT, Run, ahead, alive, launched, process_tree, relative_gap, wait_until
from verl_lite import ConfigError
from verl_lite.cli.main import main
from verl_lite.episodes.router import Usage

SDK = Path(__file__).with_name("sdk_agents.py")
ONE_STEP = ("trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
NO_FUNCTION = "reward.custom_reward_function.path=null"
# The tiny template writes no calls, so it does not show their format.
ONE_PROCESS = (f"{MULTI_TURN}.num_workers=1", f"{MULTI_TURN}.format=hermes")
FORGETFUL = (f"{MULTI_TURN}.agent={{path: {PLAIN}, name: forgetful}}", NO_FUNCTION, f"{MULTI_TURN}.num_workers=2")


def by_episode(lines):
    episodes = defaultdict(list)
    for line in lines:
        episodes[line["episode"]].append(line)
    return episodes


def assert_the_stock_gradient(run, model, within=1e-4):
    """Each episode counts once in its group's baseline, whatever its number of sequences."""
    lines = run.responses()
    episodes = by_episode(lines)
    advantages = dict(zip(episodes, plain.grpo_advantages([first for first, *_ in episodes.values()]), strict=True))
    expected = plain.policy_gradient(model, lines, [advantages[line["episode"]] for line in lines])
    assert relative_gap(run.first_gradient(), expected) < within
    assert run.metrics[-1]["training/rollout_log_probs_diff_max"] < 1e-4


def model_of(chat):
    return chat[0].partition("=")[2]


def numbered_rows(folder, count):
    return [f"data.train_files={save_secrets(folder / 'numbered.jsonl', count, number=range(count))}"]


@pytest.mark.parametrize(("name", "reward"), [("on_openai", "path=null"), ("on_anthropic", "name=varied")])
def test_an_agent_on_its_makers_client(name, reward, train, chat):
    agent = (f"{MULTI_TURN}.agent={{path: {SDK}, name: {name}}}", f"reward.custom_reward_function.{reward}")
    run = train(*chat, *ONE_STEP, *agent, "data.train_batch_size=4", *ONE_PROCESS)
    assert_the_stock_gradient(run, model_of(chat))
    assert run.metrics[0]["tools/call_frequency"] > 0 and run.metrics[0]["episodes/sequences/max"] == 1
    assert any(0 in line["response_mask"] for line in run.responses())


def test_an_agent_that_drops_its_history_on_two_workers(train, chat, on_warm_workers, tmp_path):
    run = train(*chat, *ONE_STEP, *FORGETFUL, "trainer.test_freq=1", "data.val_max_samples=4", workers=2)
    assert_the_stock_gradient(run, model_of(chat))
    episodes = by_episode(run.responses())
    assert len(episodes) == 32 and set(map(len, episodes.values())) == {1, 2}
    for lines in episodes.values():
        assert len({(line["uid"], line["score"]) for line in lines}) == 1
        assert len(lines) == 1 or lines[1]["input"] in ("look a", "look b")

    assert main(["report", str(run.folder)]) == 0
    assert "sequence 2 of 2" in (run.folder / "report.html").read_text()
    with on_warm_workers():
        assert main(["eval", str(run.folder), "--out", str(tmp_path)]) == 0
    evaluated = (tmp_path / "summary.json").read_text()
    assert f"{run.metrics[-1]['val-core/secret/reward/mean@1']:.3}"[:4] in evaluated


@pytest.mark.parametrize("workers", [1, 2])
def test_an_agents_tree_is_prefilled_once_and_has_the_stock_gradient(workers, train, chat):
    agent = [f"{MULTI_TURN}.agent={{path: {PLAIN}, name: reasoner}}", NO_FUNCTION, *ONE_PROCESS]
    sizes = ["data.train_batch_size=2", "data.max_response_length=120", f"{ACTOR}.ppo_max_token_len_per_gpu=300"]
    run = train(*chat, *agent, *sizes, *ONE_STEP, workers=workers)
    assert_the_stock_gradient(run, model_of(chat), within=1e-5)
    distinct_in_episodes = 0
    for lines in by_episode(run.responses()).values():
        sequences = [tuple(line["prompt_ids"] + line["response_ids"]) for line in lines]
        distinct_in_episodes += len({tokens[:end] for tokens in sequences for end in range(1, len(tokens))})
    (metrics,) = run.metrics
    assert metrics["episodes/sequences/max"] > 1
    assert metrics["perf/prefill_tokens"] + metrics["perf/generated_tokens"] <= distinct_in_episodes + 8 * 3


def test_a_slow_engine_does_not_hold_up_the_others_next_turns(train, chat, tmp_path, monkeypatch):
    rounds = []
    add = Usage.add
    monkeypatch.setattr(Usage, "add", lambda usage, results: rounds.append(results) or add(usage, results))
    slow = plant(tmp_path, "slow", "decode", rank=1, call=20, times=2)
    run = train(*chat, *ONE_STEP, *environment("Chatty"), slow, workers=2, folder=tmp_path)
    assert any(len(fast) > 1 and late[0].meta["seconds"] > 1 for fast, late in rounds if late)
    assert_the_stock_gradient(run, model_of(chat))


def test_a_missing_column_is_refused(train, chat):
    with pytest.raises(ConfigError, match="missing a required argument: 'difficulty'"):
        train(*chat, f"{MULTI_TURN}.agent={{path: {PLAIN}, name: needs_a_column}}")


def assert_each_prompt_and_turn_is_trained_once(run, prompts):
    steps = [line["step"] for line in run.metrics if line["step"]]
    episodes = by_episode(line for step in steps for line in run.responses(step))
    assert set(Counter(lines[0]["row"] for lines in episodes.values()).items()) == {(row, 4) for row in range(prompts)}
    for lines in episodes.values():
        masks = ["".join(map(str, line["response_mask"])) for line in lines]
        assert sum(len(mask.replace("0", " ").split()) for mask in masks) == 3


ONE_EPOCH = ("trainer.total_training_steps=null", "trainer.total_epochs=1", "data.train_batch_size=4")


@pytest.mark.parametrize("mode", ["colocate_async", "separate_async"])
def test_weight_syncs_in_the_middle_of_an_episode(mode, train, chat, tmp_path):
    waits = (f"+{MULTI_TURN}.agent.kwargs.first_row_waits_for={tmp_path}/run/rollouts/2.jsonl", "data.shuffle=false")
    settings = [*chat, *FORGETFUL, *numbered_rows(tmp_path, 16), *ONE_EPOCH, *ahead(mode, 2), *waits]
    run = train(*settings, folder=tmp_path / "run")
    assert_each_prompt_and_turn_is_trained_once(run, 16)
    assert max(line["training/off_policy/trajectory_spans/max"] for line in run.metrics) > 1


def test_a_killed_agent(train, chat, tmp_path):
    dies = f"+{MULTI_TURN}.agent.kwargs.die_once={tmp_path}/died"
    run = train(*chat, *FORGETFUL, *numbered_rows(tmp_path, 16), *ONE_EPOCH, *ahead("colocate_async", 2), dies)
    assert_each_prompt_and_turn_is_trained_once(run, 16)
    assert sum(line["episodes/restarted"] for line in run.metrics) > 0


@pytest.mark.long
def test_a_killed_driver_leaves_no_agent_and_its_resume_trains_the_rest(train, tiny, chat, tmp_path):
    settings = [*chat, *FORGETFUL, *numbered_rows(tmp_path, 32), *ONE_EPOCH, *ahead("colocate_async", 1)]
    settings += ["trainer.save_freq=1", f"trainer.rollout_data_dir={tmp_path}/run/rollouts"]
    run = Run(tmp_path / "run")
    with launched(tiny.overrides(run.folder, *settings), tmp_path / "log") as driver:
        wait_until(lambda: len(run.metrics) >= 2, explain=(tmp_path / "log").read_text)
        started = process_tree(driver.pid)
        driver.send_signal(signal.SIGKILL)
        wait_until(lambda: not any(alive(process.pid) for process in started), timeout=30)
    assert len(run.metrics) < 8
    assert_each_prompt_and_turn_is_trained_once(train(*settings, folder=run.folder), 32)


def addresses_in(trace):
    connects = [line for line in trace.read_text().splitlines() if "AF_INET" in line]
    return {line.split('"')[1].removeprefix("::ffff:") for line in connects}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["on_openai_agents", "on_langgraph", "on_smolagents", "verifiers"])
def test_a_frameworks_agent_trains_a_step_and_reaches_no_other_address(name, tiny, chat, tmp_path):
    """It needs the environment of `make .venv-agents/.installed`, and strace."""
    python = os.environ.get("AGENTS_PYTHON") or ROOT / ".venv-agents/bin/python"
    model = save_chat_model(tmp_path / "model", max_position_embeddings=4096)
    settings = [*chat, *ONE_STEP, NO_FUNCTION, f"{MODEL}.path={model}", "data.max_prompt_length=3000"]
    settings += [
        "data.train_batch_size=4",
        *ONE_PROCESS,
        f"trainer.rollout_data_dir={tmp_path}/rollouts",
    ]
    overrides = tiny.overrides(tmp_path, *settings, f"{MULTI_TURN}.agent={{path: {SDK}, name: {name}}}")
    if name == "verifiers":
        (tmp_path / "legs.py").write_text(PUBLISHED_ENVIRONMENT)
        overrides = [one for one in overrides[:-1] if "_files=" not in one]
        overrides += [f"{MULTI_TURN}.agent={{verifiers: legs, kwargs: {{gym: leg_counting}}}}", "trainer.test_freq=1"]
    trace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect", "-o", tmp_path / "trace"]
    environment = os.environ | {"PYTHONPATH": f"{ROOT}:{tmp_path}", "OPENAI_API_KEY": "sk-costs-money"}
    done = subprocess.run([*trace, python, "-m", "verl_lite.main_ppo", *overrides], env=environment, stderr=sys.stderr)
    assert done.returncode == 0 and addresses_in(tmp_path / "trace") <= {"127.0.0.1", "::1"}

    run = Run(tmp_path)
    assert len(by_episode(run.responses())) == 16
    if name == "verifiers":
        assert {"reward/check_answer_reward_func", "val-core/legs/reward/mean@1"} <= run.metrics[-1].keys()
        assert "legs" in json.dumps(run.responses()[0]["messages"])
    else:
        assert run.metrics[0]["tools/call_frequency"] > 0
        assert_the_stock_gradient(run, model)


# verifiers publishes this environment as a class, and loads environments by the name of a module.
PUBLISHED_ENVIRONMENT = """
from verifiers.envs.integrations.reasoninggym_env import ReasoningGymEnv

def load_environment(gym):
    return ReasoningGymEnv(gym, num_train_examples=8, num_eval_examples=4)
"""


@pytest.mark.slow
def test_a_verifiers_environment_keeps_its_weights_and_stop_strings_and_an_outage_is_no_score(tmp_path):
    python = os.environ.get("AGENTS_PYTHON") or ROOT / ".venv-agents/bin/python"
    done = subprocess.run([python, "-m", "tests.agents.verifiers_cases"], cwd=ROOT, stdout=subprocess.PIPE, check=True)
    right, unread, no_judge, no_sandbox, stop = json.loads(done.stdout.splitlines()[-1])
    assert right == {"reward": 1, "judged": 1, "num_turns": 1, "rubric_errors": 0, "score": 2.5}
    assert unread == {"reward": 1, "judged": 0, "num_turns": 1, "rubric_errors": 1, "score": 2}
    assert "ConnectionRefusedError" in no_judge and "SandboxGone" in no_sandbox
    assert stop == ["</answer>"]
