"""Reward functions as people write them."""

import asyncio
import logging
import textwrap
import threading
import time
from contextlib import closing

import pytest

from verl_lite import ConfigError, RayPPOTrainer, RewardError, load_config
from verl_lite.config.rewards import RewardConfig
from verl_lite.reward.arguments import RewardRequest
from verl_lite.reward.pool import RewardPool

QUESTION = {"role": "user", "content": "Q"}


def request(text, plain=False, **columns):
    messages = [QUESTION, {"role": "assistant", "content": text}]
    return RewardRequest("mine", text, "7", {"hint": "h"}, "row 1", messages, 1, plain, [4, 5], columns)


@pytest.fixture
def score(tmp_path):
    def run(source, requests, function=(), **settings):
        (path := tmp_path / f"reward_{time.monotonic_ns()}.py").write_text(textwrap.dedent(source))
        config = RewardConfig(custom_reward_function={"path": str(path), **dict(function)}, **settings)
        with closing(RewardPool(config)) as pool:
            pool.check({"mine"}, {"hint", *(name for one in requests for name in one.columns)})
            scored = pool.submit(requests)
            pool.work()
            return scored.result(60)

    return run


def test_the_prompt_the_ids_and_any_column(score, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("verl_lite"), "handlers", [caplog.handler])
    source = """
        def compute_score(prompt, response_ids, hard_level, hint, note=None, method="strict", **kwargs):
            return {"score": 1, "seen": [prompt, response_ids, hard_level, hint, note, method, sorted(kwargs)]}
        """
    full, bare = score(source, [request("a", **{"Hard Level": 3}, note="n", method="x"), request("b")])
    verls = ["data_source", "extra_info", "ground_truth", "solution_str"]
    assert full.extras["seen"] == [[QUESTION], [4, 5], 3, "h", "n", "strict", verls]
    assert bare.extras["seen"][2:5] == [None, "h", None]
    source = "def compute_score(truncated=None, prompt='mine'): return {'score': 1, 'prompt': prompt}"
    assert score(source, [request("a")])[0].extras == {"prompt": "mine"}
    source = "def compute_score(completions, ground_truth): return ground_truth"
    assert score(source, [request("a", ground_truth=3)])[0].score == 3
    assert "keeps its default for method" in caplog.text
    with pytest.raises(ConfigError, match=r"(?s)missing a required argument: 'levle'.*The columns are: hint, level"):
        score("def compute_score(levle): pass", [request("a", level=1)])


@pytest.mark.parametrize("plain", [False, True])
def test_trls_form(plain, score):
    source = """
        def compute_score(prompts, completions, completion_ids, answer, **kwargs):
            rows = zip(prompts, completions, completion_ids, answer, kwargs["id"])
            return [{"score": 1, "seen": row} for row in rows]
        """
    results = score(source, [request("a", plain, answer=1, id=8), request("b", plain, answer=2, id=9)])
    shown = ["Q", "b"] if plain else [[QUESTION], [{"role": "assistant", "content": "b"}]]
    assert results[1].extras["seen"] == [*shown, [4, 5], 2, 9]


SEVERAL = """
    def right(solution_str, bonus):
        return {"score": (solution_str == "a") + bonus, "acc": solution_str == "a", "why": "x"}

    def brief(completions, **kwargs):
        return [None if text[0]["content"] == "b" else 0.5 for text in completions]

    async def polite(solution_str):
        return None if solution_str == "b" else (1 / (solution_str != "c"), {"why": "y"})
    """


@pytest.mark.parametrize("workers", [0, 2])
def test_several_functions_add_up_by_their_weights(workers, score):
    function = {"name": ["right", "brief", "polite"], "weights": [2, -1, 0.25], "reward_kwargs": {"bonus": 1}}
    a, b, c = score(SEVERAL, list(map(request, "abc")), function, num_workers=workers, on_error="skip")
    assert (a.score, b.score, c.score) == (2 * 2 - 0.5 + 0.25, 2, None)
    assert a.extras == {"right": 2, "brief": 0.5, "polite": 1, "acc": True, "why": "x", "polite.why": "y"}
    assert "brief" not in b.extras
    with pytest.raises(RewardError, match=r"\(polite in .*ZeroDivisionError"):
        score(SEVERAL, [request("c")], function, num_workers=workers)
    with pytest.raises(RewardError, match="each returned None"):
        score(SEVERAL, [request("b")], {"name": ["brief", "polite"]}, num_workers=workers)


JUDGE = """
    import asyncio, os, pathlib, time, uuid

    def enter(folder):
        (mine := pathlib.Path(folder, uuid.uuid4().hex)).touch()
        return mine

    def leave(mine):
        return len(os.listdir(mine.parent)), mine.unlink()

    async def waits(folder):
        mine = enter(folder)
        await asyncio.sleep(0.3)
        return leave(mine)[0]

    def blocks(folder):
        mine = enter(folder)
        time.sleep(0.3)
        return leave(mine)[0]

    def flaky(folder):
        enter(folder)
        times = sorted(path.stat().st_mtime for path in pathlib.Path(folder).iterdir())
        return {"score": 1, "waits": [times[1] - times[0], times[2] - times[1]]}
    """


@pytest.mark.parametrize("name", ["waits", "blocks"])
def test_one_cap_holds_over_all_processes(name, score, tmp_path):
    (folder := tmp_path / "calls").mkdir()
    function = {"name": name, "reward_kwargs": {"folder": str(folder)}}
    results = score(JUDGE, [request("a")] * 20, function, max_concurrency=5, use_threads=name == "blocks")
    assert 2 < max(result.score for result in results) <= 5


def test_retries_wait_longer_each_time(score, tmp_path):
    for tries in (1, 2):
        (tmp_path / str(tries)).mkdir()
    flaky = [{"name": "flaky", "reward_kwargs": {"folder": str(tmp_path / str(tries))}} for tries in (1, 2)]
    with pytest.raises(RewardError, match="IndexError"):
        score(JUDGE, [request("a")], flaky[0], max_retries=1, retry_backoff_s=0)
    (result,) = score(JUDGE, [request("a")], flaky[1], max_retries=2, retry_backoff_s=0.2)
    assert result.extras["waits"][0] > 0.19 and result.extras["waits"][1] > 0.39


def test_callables_from_python(train, tiny, tmp_path, monkeypatch):
    seen, lock = [], threading.Lock()

    async def in_the_driver(prompt):
        with lock:
            seen.append(prompt)
        return 0.5

    def fit(reward_fn, *overrides):
        monkeypatch.setattr(RayPPOTrainer.__init__, "__defaults__", (reward_fn,))
        return train(*overrides)

    factor = 3
    run = fit(
        [lambda response_ids: factor * len(response_ids), lambda: 1],
        "reward.custom_reward_function.weights=[1,10]",
        "reward.num_workers=1",
    )
    assert [line["score"] for line in run.responses()] == [
        3 * len(line["response_ids"]) + 10 for line in run.responses()
    ]
    assert run.metrics[0]["reward/lambda_2"] == 1
    with pytest.raises(ConfigError, match="num_workers=0"):
        fit(in_the_driver, "reward.num_workers=1")

    async def in_a_notebook():
        return fit(in_the_driver, "reward.num_workers=0")

    assert asyncio.run(in_a_notebook()).metrics[0]["critic/score/mean"] == 0.5 and len(seen) == 64
    on_main = fit(lambda: threading.current_thread() is threading.main_thread(), "reward.num_workers=0")
    assert on_main.metrics[0]["critic/score/min"] == 1
    with pytest.raises(ConfigError, match="Pass it as reward_fn again"):
        RayPPOTrainer(load_config([], str(run.folder / "config.yaml")), reward_fn=())


def test_in_the_driver_a_function_gets_the_runs_variables_and_its_latest_source(tmp_path):
    config = RewardConfig(custom_reward_function={"path": str(path := tmp_path / "edited.py")}, num_workers=0)
    for factor in (1, 2):
        path.write_text(f"import os\ndef compute_score(): return {factor} * int(os.environ['JUDGE_LEVEL'])")
        with closing(RewardPool(config, {"JUDGE_LEVEL": "3"})) as pool:
            scored = pool.submit([request("a")])
            pool.work()
        assert scored.result(0)[0].score == 3 * factor
