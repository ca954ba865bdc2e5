"""What tools and environments do to an episode, and how it ends when they misbehave."""

import asyncio
import json
import re

import pytest

from tests.agents.chat import DONE, END, USER_CODE, call, results, verl_tool
from tests.runs import alive, wait_until
from verl_lite import ToolError
from verl_lite.supervisor.calls import Call, Session
from verl_lite.tools.calls import ToolCall
from verl_lite.tools.setup import start_supervisor

GO_ON, WIN = ["Go on", 0.25, False], [None, 1, True]


def acting(how, **more):
    return (call("act", how=how, **more) + END, DONE), {}


def test_schemas_come_from_hints_and_docstrings(play):
    properties = {"a": {"type": "integer", "description": "The first."}, "b": {"type": "integer", "description": "b"}}
    parameters = {"type": "object", "properties": properties, "required": ["a"]}
    function = {"name": "add", "description": "Adds two numbers.", "parameters": parameters}
    assert play().setup.catalog.schemas["add"] == {"type": "function", "function": function}


def test_a_bad_call_is_answered_and_counted(play, warnings):
    answers = {
        call("add", a="2", b=3): "^5$",
        call("echo", text="x", style="pair"): r"^\[1.5, 2.5\]$",
        call("<|im_start|>"): "There is no tool .* The tools are: add, echo",
        "<tool_call>{'name'}</tool_call>": "could not be read",
        call("add", b="x", c=1): "a: Missing required argument; b: Input should be a valid integer.*; c: Unexpected",
        call("act", how="huge"): "act raised ValueError: Exceeds the limit",
        call("act", how="raise"): "act raised KeyError: 'oops'",
    }
    episode = play().run(*(text + END for text in answers), DONE)
    for result, pattern in zip(results(episode), answers.values(), strict=True):
        assert re.search(pattern, result), result
    record = episode.interaction
    assert (record.calls, record.failed_calls, record.num_turns, episode.finish_reason) == (7, 5, 16, "stop")
    assert "The tool act raised ValueError" in warnings.text and "oops" not in episode.text


def test_calls_past_the_cap_of_a_turn_do_not_vanish(play):
    episode = play(max_parallel_calls=2).run(3 * call("add", a=1) + END, DONE)
    assert results(episode) == ["1", "1", "Error: This call was not made. A turn can make at most 2."]


@pytest.mark.parametrize("cap", [{"max_assistant_turns": 3}, {"max_user_turns": 2}])
def test_the_caps_on_turns_end_repeated_calls_and_the_last_ones_never_run(cap, play):
    episode = play(**cap).run(*[call("nothing") + END] * 9)
    assert (len(results(episode)), episode.finish_reason, episode.loss_mask[-1]) == (2, "max_turns", True)


def test_a_round_that_would_fill_the_context_is_left_out(play):
    episode = play(length=150).run(call("echo", text="y" * 50) + END, DONE)
    assert (results(episode), episode.finish_reason, episode.loss_mask.all()) == ([], "length", True)


@pytest.mark.parametrize(
    ("side", "shown"),
    [("left", "(truncated)...ghij"), ("right", "abcd...(truncated)"), ("middle", "ab...(truncated)...ij")],
)
def test_long_results_are_cut_as_in_verl(side, shown, play, warnings):
    game = play(max_tool_response_length=4, tool_response_truncate_side=side)
    assert results(game.run(call("echo", text="abcdefghij") + END, DONE)) == [shown]
    assert "max_tool_response_length=4" in warnings.text


def test_100_mb_from_a_tool_or_an_environment(play):
    game = play(environment={}, max_tool_response_length=256)
    episode = game.run(acting("flood")[0][0], DONE, script=["flood"])
    assert len(results(episode)[0]) < 300 and episode.finish_reason == "length"
    assert len(json.dumps(episode.messages)) < 1000


def test_a_registered_parser(play):
    assert results(play(format="shout").run(f"<think>NO</think> say HELLO{END}", DONE)) == ["HELLO"]


def test_a_row_chooses_its_tools(play):
    game = play()
    episode = game.run(call("echo", text="x") + END, DONE, extra_info={"tool_selection": ["add"]})
    assert results(episode)[0].endswith("The tools are: add.") and "echo" not in game.tokenizer.decode(
        episode.prompt.ids
    )
    assert results(game.run(call("add", a=1) + END, agent_name="single_turn_agent")) == []


def test_verls_tools_work_without_verl(play, tmp_path):
    files = {
        "function_tool_path": "pkg://tests.agents.verl_code",
        "tool_config_path": verl_tool(tmp_path)[0].split("=")[1],
    }
    row = {"extra_info": {"tools_kwargs": {"look": {"create_kwargs": {"secret": "c"}}}}}
    episode = play(**files).run(*[call("look") + END] * 2, call("twice", number=4) + END, DONE, **row)
    record = episode.interaction
    assert (results(episode), record.tool_rewards, record.reward) == (["c", "c", "8"], [0.25, 0.25, 0.5], None)
    assert record.tool_fields == {"looks": 2, "unreleased": 0}
    assert record.tool_metrics == [("look/depth", 1), ("look/depth", 2)]


def test_an_environments_observations_and_rewards(play):
    two = [{"role": "system", "content": "Note"}, {"role": "user", "content": "Well?"}]
    game = play(tools=False, environment={"kwargs": {"deck": [2, 3]}})
    game.run(DONE, script=[WIN])
    episode = game.run(*[DONE] * 4, script=[GO_ON, [two, None, False], [None, 0.5, False], ["Unseen", 1, True]])
    roles = ["user", "assistant", "user", "assistant", "system", "user", "assistant", "assistant"]
    assert [message["role"] for message in episode.messages] == roles
    expected = game.tokenizer.apply_chat_template(episode.messages, tokenize=False)
    assert game.tokenizer.decode([*episode.prompt.ids, *episode.tokens]) + "\n" == expected
    assert (episode.interaction.reward, episode.text) == (1.75, "Done\nDone\nDone\nDone")
    other = play(tools=False, environment={}).run(
        DONE, f"a{END}", environment="Riddle", reward_model={"ground_truth": "a"}
    )
    assert other.interaction.reward == 1


@pytest.mark.parametrize(
    ("result", "cause"),
    [
        ("raise", "Scripted.step raised KeyError"),
        (["x", 1], "must return"),
        (["x", float("nan"), False], "not a finite number"),
        ([3, 0, False], "An observation must be text"),
        ([[{"role": "narrator", "content": "x"}], 0, False], "drops the role 'narrator'"),
    ],
)
def test_an_environment_that_fails_is_named_and_closed(result, cause, play, tmp_path):
    game = play(tools=False, environment={"kwargs": {"log": str(tmp_path / "log")}})
    with pytest.raises(ToolError, match=f"(?s){cause}.*train.jsonl, row 1"):
        game.run(DONE, DONE, script=[result], name="x")
    game.agent.close()
    assert (tmp_path / "log").read_text() == "reset x\nclose x\n"


def test_close_is_called_at_every_ending(play, tmp_path):
    game = play(tools=False, environment={"kwargs": {"log": str(tmp_path / "log")}}, max_assistant_turns=2, length=99)
    scripts = {"stop": [WIN], "max_turns": [GO_ON] * 2, "length": [["x" * 99, 0, False]]}
    for name, script in scripts.items():
        assert game.run(DONE, DONE, script=script, name=name).finish_reason == name

    async def cancel():
        task = asyncio.create_task(game.episode(game.prompt(script=[], name="cancelled"), [600.0]))
        await asyncio.to_thread(wait_until, lambda: "cancelled" in (tmp_path / "log").read_text())
        task.cancel()

    asyncio.run(cancel())
    game.agent.close()
    assert re.findall("close (.*)", (tmp_path / "log").read_text()) == [*scripts, "cancelled"]


FAULTS = {
    "hang": r"still running after multi_turn.timeout_s=2 .*in misbehave",
    "spin": r"still running after multi_turn.timeout_s=2 .*in misbehave",
    "segfault": "died of SIGSEGV.*in misbehave",
    "exit": "exit code 7",
    "sys.exit": "raised SystemExit.*in misbehave",
}


@pytest.mark.parametrize("how", FAULTS)
def test_a_fault_names_the_tool_the_row_and_the_stack(how, play):
    game = play(timeout_s=2, num_workers=1)
    with pytest.raises(ToolError, match=f"(?s)The tool act, called with .*{FAULTS[how]}.*row 3 ") as caught:
        game.run_all([acting("slow"), acting("slow"), acting(how), acting("slow")])
    game.agent.close()
    assert caught.value.failure.kind == "tool" and not alive(caught.value.failure.pid)


@pytest.mark.parametrize("blocks", [False, True])
def test_an_async_tool_that_hangs(blocks, play):
    with pytest.raises(ToolError, match=r"(?s)still running.*user_code.py.* in wait_forever.*row 2 "):
        play(timeout_s=1, num_workers=1).run_all([acting("slow"), ([call("wait_forever", blocks=blocks) + END], {})])


@pytest.mark.parametrize("how", ["hang", "spin", "exit"])
def test_only_the_culprit_is_left_out_and_its_neighbours_start_again(how, play, tmp_path):
    settings = {"timeout_s": 2, "num_workers": 1, "on_error": "skip"}
    game = play(tools=False, environment={"kwargs": {"log": str(tmp_path / "log")}}, **settings)
    rows = {"in a call": ([DONE] * 2, ["slow", WIN]), "culprit": ([DONE], [how]), "generating": ([3.0], [WIN])}
    done = game.run_all([(turns, {"script": script, "name": name}) for name, (turns, script) in rows.items()])
    assert [one and one.interaction.reward for one in done] == [1, None, 1]
    assert done[2].interaction.restarts == (how != "hang")  # A call that only sleeps lets its neighbours finish.
    assert sorted(re.findall("close (.*)", (tmp_path / "log").read_text())) == ["generating", "in a call"]


def test_children_that_a_tool_leaks_end_with_the_run(play):
    game = play()
    pids = list(map(int, results(game.run(*acting("leak")[0]))[0].split()))
    assert all(map(alive, pids))
    game.agent.close()
    wait_until(lambda: not any(map(alive, pids)), 10)


def test_the_cap_on_concurrency_is_not_the_cores(play, tmp_path):
    for name in ("meet", "count"):
        (tmp_path / name).mkdir()
    assert all(play(timeout_s=20).run_all([acting("meet", where=str(tmp_path / "meet"))] * 40))
    counted = play(max_concurrency=3).run_all([acting("count", where=str(tmp_path / "count"))] * 12)
    assert max(int(results(one)[0]) for one in counted) <= 3


def test_a_file_that_serves_as_tools_and_environment_is_imported_once(play, tmp_path):
    (path := tmp_path / "both.py").write_text(USER_CODE.read_text() + f"\nprint(1, file=open('{tmp_path}/log', 'a'))")
    game = play(function_tool_path=str(path), environment={"path": str(path)}, num_workers=1)
    (tmp_path / "log").unlink()
    game.run(DONE, script=[WIN])
    assert (tmp_path / "log").read_text() == "1\n"


def test_a_thread_that_an_async_tool_started_is_blamed_on_that_call(play):
    scripts = [((call("offload", how=how) + END, DONE), {}) for how in ("slow", "spin")]
    with pytest.raises(ToolError, match=r"(?s)still running.*in misbehave.*row 2 "):
        play(timeout_s=1.5, num_workers=1).run_all(scripts)


def test_two_calls_of_a_session_that_runs_alone_share_its_process(play):
    supervisor, session = start_supervisor(play(num_workers=1).config), Session(alone=True)
    supervisor.submit(calls := [Call(("call", 0, ToolCall("add", {"a": a}), {}), session) for a in (1, 2)])
    assert [one.future.result(30).text for one in calls] == ["1", "2"]
    supervisor.close()
