"""The user's own agent in its supervised process, with a script for the model."""

import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from tests.agents.chat import DONE, MULTI_TURN
from tests.agents.scripted import config_with
from verl_lite import ConfigError, load_config
from verl_lite.config.rewards import RewardShapingConfig
from verl_lite.data.prompt_queue import QueuedPrompt
from verl_lite.episodes.episode import Group, Progress
from verl_lite.episodes.filters import varies
from verl_lite.episodes.reward_requests import reward_request
from verl_lite.episodes.score import add_up, parts_of, require_agents_scores
from verl_lite.errors import RewardError, ToolError
from verl_lite.preflight.agent import read_catalog
from verl_lite.trainer.inputs_by_name import InputsByName
from verl_lite.trainer.validation import validation_metrics

PLAIN = str(Path(__file__).with_name("plain_agents.py"))


@pytest.fixture
def outside(play):
    return lambda agent=None, **settings: play(tools=False, agent=agent or {"path": PLAIN}, num_workers=1, **settings)


def score_of(episode, config):
    return add_up(parts_of(episode, None, None), config.reward, "a row")


def test_it_returns_a_score_or_a_result(outside):
    played = outside()
    returns = [0.5, {"score": True, "steps": 3}, "42", {"patch": "diff"}]
    number, scored, text, other = played.run_all([([DONE], {"returns": one}) for one in returns])
    assert score_of(number, played.config).value == 0.5
    assert score_of(scored, played.config).extras == {"steps": 3, "agent": 1.0}
    assert reward_request(text, None).solution_str == "42"
    request = reward_request(other, None)
    assert (request.solution_str, request.extra_info["agent_result"]) == ("Done", {"patch": "diff"})
    assert request.messages[-1] == {"role": "assistant", "content": "Done"}
    with pytest.raises(RewardError, match=r"returned '42' for train.jsonl, row 3, which is no score"):
        require_agents_scores([number, text], played.config)


@pytest.mark.parametrize(
    ("does", "report"),
    [
        ("hangs", r"(?s)agent in \S+plain_agents.py\) was still running after multi_turn.timeout_s=1.*in agent"),
        ("raises", r"(?s)raised KeyError.*no such file.*row 1"),
        ("nothing", "without one reply from the model"),
    ],
)
def test_one_that_misbehaves_is_named(does, report, outside):
    with pytest.raises(ToolError, match=report):
        outside(timeout_s=1).run(DONE, does=does)


def test_its_wait_for_the_model_is_not_on_its_clock(outside):
    assert outside(timeout_s=0.8).run(2.0, returns=1).text == "waited"


@pytest.mark.parametrize(("settings", "ending"), [({"length": 1}, "length"), ({"max_assistant_turns": 3}, "max_turns")])
def test_one_that_raises_at_a_limit_is_trained_with_no_score_of_its_own(settings, ending, outside):
    played = outside(**settings)
    episode = played.run(*["D"] * 99, does="goes on")
    assert (episode.finish_reason, len(episode.sequences), score_of(episode, played.config).value) == (ending, 1, 0)
    require_agents_scores([episode], played.config)


def test_one_that_raises_after_a_cut_off_reply_is_trained_too(outside):
    played = outside()
    episode = played.run("D", does="raises")
    assert (episode.finish_reason, score_of(episode, played.config).value) == ("length", 0)


def test_a_short_reply_after_which_it_went_on_excuses_no_later_error(outside):
    with pytest.raises(ToolError, match="no such file"):
        outside().run("D", DONE, does="asks again and raises")


def test_one_that_was_cut_short_has_0_for_its_own_sources_components_alone(outside):
    played = outside()
    episodes = played.run_all([([DONE], {"returns": {"score": 1, "right": 1}}), *[(["D"], {"does": "raises"})] * 2])
    for episode in episodes:
        episode.score = score_of(episode, played.config)
    episodes[2].prompt = replace(episodes[2].prompt, source="another")

    def read(some):
        return InputsByName(None, SimpleNamespace(found_inputs=[]), some, None).for_estimator("right")

    np.testing.assert_equal(read(episodes), [1, 0, np.nan])
    np.testing.assert_equal(read(episodes[1:]), [0, 0])


def test_a_limit_is_not_forgotten_when_another_request_is_answered_after_it(outside):
    assert outside().run(DONE, DONE, does="raises late").interaction.outcome.was_cut_short


def test_one_that_was_cut_short_counts_as_wrong_in_validation_and_in_the_filter(outside):
    played = outside()
    episodes = played.run_all([([DONE], {"returns": {"score": 1, "acc": 1}}), (["D"], {"does": "raises"})])
    for episode in episodes:
        episode.score = score_of(episode, played.config)
    group = Group(QueuedPrompt(0, 0, 0, 0, 0), 0, Progress(), episodes)
    assert varies(group, "acc") and validation_metrics([group], played.config)["val-core/default/acc/mean@1"] == 0.5


def test_its_last_reply_comes_last_and_the_overlong_penalty_goes_by_its_longest_sequence(outside):
    episode = outside().run(DONE, "Here<|im_end|>", "Final<|im_end|>", does="delegates")
    assert [sequence.text for sequence in episode.sequences] == ["Here", "Done\nFinal"]
    longest = len(episode.sequences[1].tokens)
    for limit, penalty in ((longest + 2, 0), (longest + 1, -0.5), (longest - 4, -1)):
        shaping = RewardShapingConfig(max_resp_len=limit, overlong_buffer_cfg={"enable": True, "len": 2})
        assert parts_of(episode, None, shaping).length_penalty == penalty


def test_it_gets_no_providers_key(outside, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-costs-money")
    monkeypatch.setenv("GROQ_API_KEY", "gsk-costs-money")
    seen = outside().run(DONE, does="reads keys").interaction.outcome.result
    assert "money" not in str(seen) and seen["OPENAI_BASE_URL"].startswith("http://127.0.0.1:")


def test_a_command(outside):
    command = {"command": f"{sys.executable} -I -S '{PLAIN}'"}
    rows = [{"reward_model": {"ground_truth": truth}} for truth in ("7", None)]
    scored, plain = outside(command).run_all([(["7<|im_end|>"], row) for row in rows])
    assert (scored.interaction.outcome.score, scored.interaction.outcome.extras) == (1, {"words": 1})
    assert (plain.interaction.outcome.score, plain.interaction.outcome.result) == (None, "7")
    assert plain.sequences[0].context.tokens.tolist() == plain.prompt.ids.tolist()
    boasts = outside(command).run('{"score": 100}<|im_end|>').interaction.outcome
    assert (boasts.score, boasts.result) == (None, '{"score": 100}')
    with pytest.raises(ToolError, match="wrote 'Done' to VERL_LITE_SCORE"):
        outside(command).run(DONE, reward_model={"ground_truth": "as said"})
    with pytest.raises(ToolError, match=r"exited with code 1\.\nIt broke"):
        outside(command).run(DONE, reward_model={"ground_truth": "exit"})


@pytest.mark.parametrize(
    ("agent", "report"),
    [
        ({"path": PLAIN, "name": "absent"}, "has no function absent"),
        ({"path": PLAIN, "name": "takes_no_key"}, "takes no api_key"),
        ({"path": PLAIN, "kwargs": {"levle": 1}}, "takes no levle"),
        ({"command": "no-such-agent --go"}, "no such program"),
        ({"verifiers": "no-such-environment"}, "verifiers is not installed|no-such-environment"),
    ],
)
def test_the_preflight_refuses(agent, report):
    with pytest.raises(ConfigError, match=report):
        read_catalog(config_with(agent=agent))


@pytest.mark.parametrize(
    ("settings", "report"),
    [
        ("{agent: {name: mine}}", "agent.name: it is set, but there is no agent"),
        ("{agent: {path: a.py, command: a}}", "a run has one agent"),
        ("{agent: {path: a.py}, function_tool_path: b.py}", "runs its own tools"),
    ],
)
def test_the_config_refuses(settings, report):
    with pytest.raises(ConfigError, match=report):
        load_config([f"{MULTI_TURN}={settings}"])
