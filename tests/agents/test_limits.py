"""What bounds a run's tools and environments, what they leave behind, and how their failures are named."""

import asyncio
import os
import subprocess
import sys
import threading

import psutil
import pytest

from tests.agents.chat import DONE, END, SMALL_CODE, call, small_environment
from tests.runs import ROOT, alive, wait_until
from verl_lite import ToolError
from verl_lite.trainer.health import HealthCheck


def calling(name, **arguments):
    return (call(name, **arguments) + END, DONE), {}


def holding(play, folder, kwargs=(), **settings):
    return play(tools=False, environment=small_environment("Holds", folder=str(folder), **dict(kwargs)), **settings)


def cancel_when(game, count, turns, is_ready):
    async def run():
        prompt = game.prompt()
        tasks = [asyncio.create_task(game.episode(prompt, turns)) for _ in range(count)]
        await asyncio.to_thread(wait_until, is_ready)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    asyncio.run(run())


def test_only_so_many_environments_are_open_at_once(play, tmp_path):
    game = holding(play, tmp_path)

    async def run():
        prompt = game.prompt()
        return await asyncio.gather(*(game.episode(prompt, [0.5]) for _ in range(600)))

    assert 1 < max(one.interaction.reward for one in asyncio.run(run())) <= 512
    assert not os.listdir(tmp_path)


def test_the_end_of_a_run_waits_while_environments_keep_closing(play, tmp_path, monkeypatch, warnings):
    monkeypatch.setattr("verl_lite.tools.toolbox.CLOSING_S", 1.5)
    game = holding(play, tmp_path, {"close_s": 0.1}, max_concurrency=1, num_workers=1)
    cancel_when(game, 20, [600.0], lambda: len(os.listdir(tmp_path)) == 20)
    game.agent.close()
    assert not os.listdir(tmp_path) and not warnings.text


def test_environments_that_could_not_be_closed_are_counted(play, tmp_path, monkeypatch, warnings):
    monkeypatch.setattr("verl_lite.tools.toolbox.CLOSING_S", 0.1)
    game = holding(play, tmp_path, {"close_s": 600}, num_workers=1)
    cancel_when(game, 3, [600.0], lambda: len(os.listdir(tmp_path)) == 3)
    game.agent.close()
    assert "3 of the run's environments were not closed" in warnings.text


def test_an_episode_that_is_dropped_inside_step_is_interrupted_and_closed(play, tmp_path):
    game = holding(play, tmp_path, {"step_s": 600}, timeout_s=600)
    cancel_when(game, 1, [DONE], lambda: any(path.read_text() for path in tmp_path.iterdir()))
    wait_until(lambda: not os.listdir(tmp_path), 20)


def tool_processes():
    count = 0
    for child in psutil.Process().children(recursive=True):
        try:
            count += child.cmdline()[1:3] == ["-u", "-c"] and "supervisor.worker" in child.cmdline()[3]
        except psutil.Error:
            continue
    return count


def test_num_workers_holds_while_calls_hang_and_crash(play):
    game = play(function_tool_path=SMALL_CODE, num_workers=2, timeout_s=0.5, max_concurrency=4, on_error="skip")
    scripts = [calling("wait", seconds=600 if number % 3 == 0 else 0.05) for number in range(15)]
    scripts[7] = calling("give", source="os._exit(1)")
    before = tool_processes()
    counts = []
    done = threading.Event()

    def watch():
        while not done.wait(0.05):
            counts.append(tool_processes() - before)

    threading.Thread(target=watch).start()
    try:
        episodes = game.run_all(scripts)
    finally:
        done.set()
    assert max(counts) <= 2
    assert not any(episodes[number] for number in (0, 3, 6, 7, 9, 12)) and any(episodes)


@pytest.mark.parametrize("crashes", [False, True])
def test_children_with_a_session_of_their_own_end_with_the_tools_process(crashes, play, tmp_path):
    game = play(function_tool_path=SMALL_CODE, on_error="skip")
    game.run_all([calling("leave_children", path=str(tmp_path / "pids"), crashes=crashes)])
    game.agent.close()
    assert_all_end(tmp_path / "pids")


KILLED_DRIVER = """
import os, signal, sys
from verl_lite.config.rewards import RewardConfig
from verl_lite.reward.pool import RewardPool, RewardRequest

function = {"path": sys.argv[1], "name": "leave_children", "reward_kwargs": {"path": sys.argv[2], "crashes": False}}
pool = RewardPool(RewardConfig(custom_reward_function=function))
pool.submit([RewardRequest("mine", "a", "7", {}, "row 1")]).result()
os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_rewards_children_end_with_a_killed_driver(tmp_path):
    driver = subprocess.run([sys.executable, "-c", KILLED_DRIVER, SMALL_CODE, tmp_path / "pids"], cwd=ROOT)
    assert driver.returncode == -9
    assert_all_end(tmp_path / "pids")


def assert_all_end(path):
    pids = list(map(int, path.read_text().split()))
    try:
        wait_until(lambda: not any(map(alive, pids)), 10)
    finally:
        for pid in filter(alive, pids):
            psutil.Process(pid).kill()


def test_a_stopped_process_is_not_called_slow(play):
    with pytest.raises(ToolError, match=r"The tool stop, .* had its process stopped, by a signal such as SIGSTOP"):
        play(function_tool_path=SMALL_CODE, timeout_s=0.5).run_all([calling("stop")])


def test_a_tool_or_an_environment_can_discard_its_episode(play, warnings):
    game = play(function_tool_path=SMALL_CODE, environment=small_environment("Discards"))
    assert game.run_all([calling("discard"), ([DONE], {})]) == [None, None]
    assert warnings.text.count("discarded its episode: The sandbox is full.") == 2


def test_only_a_tools_own_failures_count_toward_stopping_the_run(play):
    game = play(function_tool_path=SMALL_CODE)
    game.run_all([calling("wait", seconds="long")] * 20 + [calling("give", source="1 / 0")] * 18)
    game.agent.health.check()
    game.run_all([calling("give", source="1")] * 2)
    game.agent.health.check()
    game.run_all([calling("give", source="1")] * 20 + [calling("discard")] * 20)
    with pytest.raises(ToolError, match=r"(?s)The tool discard failed in 20 of its last 20 calls.*sandbox is full"):
        game.agent.health.check()


def test_a_turn_that_reached_max_turn_length_is_recorded_and_told_so(play):
    episode = play(function_tool_path=SMALL_CODE).run(call("wait", seconds=0)[:30], "It is")
    assert "cut off, because a turn can have at most" in episode.messages[2]["content"]
    assert (episode.finish_reason, episode.interaction.ended_by) == ("length", "max_turn_length")


@pytest.mark.parametrize(
    ("shares", "cause"),
    [
        ({"episodes/max_turn_length_ratio": 0.8}, "at actor_rollout_ref.rollout.multi_turn.max_turn_length"),
        ({"episodes/overflow_ratio": 0.8}, "because a tool's result or an observation did not fit"),
        ({"episodes/overflow_ratio": 0.2}, "at data.max_response_length"),
    ],
)
def test_the_warning_of_cut_off_responses_names_their_cause(shares, cause, warnings):
    health = HealthCheck()
    for _ in range(5):
        health.observe({"critic/score/max": 1, "critic/score/min": 0, "response_length/clip_ratio": 1} | shares)
    assert f"cut off {cause}" in warnings.text
