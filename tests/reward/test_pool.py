import logging
import os
import select
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path
from socket import MSG_PEEK

import psutil
import pytest

from verl_lite.config.rewards import RewardConfig
from verl_lite.errors import ConfigError, RewardError
from verl_lite.reward import pool as pool_module
from verl_lite.reward.arguments import RewardRequest
from verl_lite.reward.pool import RewardPool, has_scorer
from verl_lite.reward.results import RewardResult

IMPORTS = "import asyncio, ctypes, os, signal, subprocess, sys, time\nfrom pathlib import Path\n"


@pytest.fixture
def make_pool(tmp_path):
    pools = []

    def make(source=None, kwargs=None, manager="naive", **settings):
        if source is not None:
            path = tmp_path / "my_reward.py"
            path.write_text(IMPORTS + textwrap.dedent(source))
            settings["custom_reward_function"] = {"path": str(path), "reward_kwargs": kwargs or {}}
        pools.append(RewardPool(RewardConfig(reward_manager={"name": manager}, **settings)))
        return pools[-1]

    yield make
    for pool in pools:
        pool.close()


def requests(responses, source="mine", truth="7"):
    info = {"level": 1}
    return [RewardRequest(source, text, truth, info, f"train.parquet, row {i}") for i, text in enumerate(responses)]


def score(pool, responses, **row):
    return pool.submit(requests(responses, **row)).result(60)


def scores(pool, responses, **row):
    return [result.score for result in score(pool, responses, **row)]


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def read_pids(path):
    eventually(lambda: path.exists() and path.read_text())
    return [int(word) for word in path.read_text().split()]


def test_many_results_come_in_order_from_a_few_light_processes_that_are_kept(make_pool):
    pool = make_pool(
        """
        def compute_score(solution_str):
            heavy = sorted({"torch", "numpy", "pydantic", "ray"} & set(sys.modules))
            return {"score": int(solution_str), "pid": os.getpid(), "heavy": heavy}
        """,
        num_workers=2,
    )
    results = score(pool, map(str, range(8192))) + score(pool, map(str, range(8192, 8200)))
    assert [result.score for result in results] == list(range(8200))
    assert len({result.extras["pid"] for result in results}) <= 2
    assert results[0].extras["heavy"] == []
    assert score(pool, []) == []


def test_arguments_neighbours_printing_alarms_and_plain_extras(make_pool, tmp_path, capfd):
    (tmp_path / "neighbour.py").write_text("BONUS = 0.25")
    source = """
        import numpy as np
        from neighbour import BONUS

        def compute_score(ground_truth, weight, **rest):
            signal.signal(signal.SIGALRM, lambda *_: None)
            signal.alarm(0)
            asyncio.run(asyncio.sleep(0))
            print("scoring", rest["data_source"])
            level = rest["extra_info"].pop("level")
            extras = {"ok": np.bool_(True), "all": np.arange(2), "gap": float("nan"), "path": Path("a"), "level": level}
            extras["size"] = len(rest["solution_str"])
            return {"score": np.float32(weight * int(ground_truth) + BONUS), **extras}
        """
    results = score(make_pool(source, kwargs={"weight": 2}), ["x" * 300_000] * 24)
    extras = {"size": 300_000, "ok": True, "all": [0, 1], "gap": None, "path": "a", "level": 1}
    assert results == [RewardResult(14.25, extras)] * 24
    assert "scoring mine" in capfd.readouterr().out


def test_built_in_scorers(make_pool):
    pool = make_pool(manager="batch")
    assert pool.check({"openai/gsm8k"}) == "built-in, for openai/gsm8k"
    expected = [RewardResult(1.0, {"acc": 1.0}), RewardResult(0.0, {"acc": 0.0})]
    assert score(pool, ["#### 7", "#### 8"], source="openai/gsm8k") == expected
    assert scores(pool, [r"Answer: \frac{14}{2}"], source="math_dapo") == [1]


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_plain_functions_run_in_parallel(make_pool, tmp_path):
    source = """
        def compute_score(solution_str):
            Path(__file__).with_name(solution_str).touch()
            while not all(Path(__file__).with_name(name).exists() for name in "ab"):
                time.sleep(0.01)
            return 1
        """
    assert scores(make_pool(source, timeout_s=30), "ab") == [1, 1]


def test_async_calls_overlap(make_pool):
    source = """
        everyone = asyncio.Barrier(50)

        async def compute_score(solution_str):
            await everyone.wait()
            return int(solution_str)
        """
    assert scores(make_pool(source, num_workers=1, timeout_s=30), map(str, range(50))) == list(range(50))


FAULTS = {
    "while True: pass": "still running after reward.timeout_s=1",
    "1 / 0": "ZeroDivisionError: division by zero",
    "sys.exit(0)": "raised SystemExit",
    "os._exit(5)": "exit code 5",
    "ctypes.string_at(0)": "died of SIGSEGV",
    "return None": "score None",
    "return {'score': float('nan')}": "score nan",
    "return {'acc': 1}": "no 'score' key",
    "return '1'": "score '1'",
}
PLAIN = "def compute_score(solution_str):\n    if solution_str == 'bad':\n        {}\n    return 1"
ASYNC = """
async def compute_score(solution_str):
    await asyncio.sleep(0.01 if solution_str == 'bad' else 0.1)
    if solution_str == 'bad':
        {}
    return 1
"""
RESPONSES = ["good"] * 2 + ["bad"] + ["good"] * 20


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_names_file_row_and_response(make_pool, fault):
    with pytest.raises(RewardError) as caught:
        score(make_pool(PLAIN.format(fault), timeout_s=1 if "while" in fault else 600), RESPONSES)
    failure = caught.value.failure
    assert failure.kind == "reward"
    assert failure.signal == ("SIGSEGV" if "ctypes" in fault else None)
    for part in (FAULTS[fault], "my_reward.py", "train.parquet, row 2 ", "'bad'"):
        assert part in failure.message
    assert "worker.py" not in failure.message
    assert is_gone(failure.pid)
    if "return" not in fault and "_exit" not in fault:
        assert "line 5" in failure.message


@pytest.mark.parametrize(
    "source",
    [PLAIN.format(fault) for fault in ("os.kill(os.getpid(), signal.SIGSTOP)", "os._exit(1)", "return None")]
    + [ASYNC.format(fault) for fault in ("while True: pass", "await asyncio.sleep(600)", "os._exit(1)", "sys.exit()")],
)
def test_skip_leaves_out_only_the_culprit(make_pool, source):
    pool = make_pool(source, timeout_s=1, on_error="skip", num_workers=1)
    assert scores(pool, RESPONSES) == [None if text == "bad" else 1 for text in RESPONSES]
    assert scores(pool, ["good"]) == [1]


def test_only_the_first_skips_are_logged(make_pool, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("verl_lite"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("verl_lite"), "propagate", False)
    assert scores(make_pool(PLAIN.format("return None"), on_error="skip"), ["bad"] * 20) == [None] * 20
    assert len(caplog.records) == pool_module.LOGGED_SKIPS
    assert "train.parquet, row" in caplog.records[0].getMessage()


def test_importing_and_waiting_for_other_calls_do_not_count_against_the_limit(make_pool):
    source = """
        time.sleep(1.2)

        async def compute_score():
            await asyncio.sleep(0.05)
            time.sleep(0.05)
            return 1
        """
    assert scores(make_pool(source, timeout_s=1, num_workers=1), ["x"] * 30) == [1] * 30


def test_a_batch_function_is_called_once_with_lists(make_pool):
    source = """
        def compute_score(solution_strs, ground_truths, extra_infos):
            if "short" in solution_strs:
                return [1]
            return [None if text == "bad" else {"score": len(solution_strs)} for text in solution_strs]
        """
    pool = make_pool(source, manager="batch")
    assert "once for each batch" in pool.check({"mine"})
    assert scores(pool, "abc") == [3, 3, 3]
    with pytest.raises(RewardError, match=r"the response to train\.parquet, row 1 "):
        score(pool, ["a", "bad"])
    with pytest.raises(RewardError, match=r"1 results for 2 responses\nIt was scoring a batch of 2"):
        score(pool, ["a", "short"])
    assert scores(make_pool(source, manager="batch", on_error="skip"), ["a", "bad"]) == [2, None]


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        ("def broken(:", "SyntaxError"),
        ("os.abort()", "importing the file died of SIGABRT"),
        ("def reward(): pass", "no such function. It has: reward"),
        ("def compute_score(response): pass", "missing a required argument: 'response'"),
        ("def compute_score(solution_strs): pass", "reward_manager.name=batch"),
    ],
)
def test_check_refuses_an_unusable_function(make_pool, source, expected):
    with pytest.raises(ConfigError, match=expected):
        make_pool(source).check({"mine"})


def test_check_refuses_a_missing_file_a_stray_kwarg_and_a_hanging_import(make_pool, tmp_path, monkeypatch):
    with pytest.raises(ConfigError, match="no such file"):
        make_pool(custom_reward_function={"path": str(tmp_path / "absent.py")}).check(set())
    with pytest.raises(ConfigError, match="unexpected keyword argument 'wieght'"):
        make_pool("def compute_score(weight=1): pass", kwargs={"wieght": 2}).check(set())
    monkeypatch.setattr("verl_lite.supervisor.supervisor.IMPORT_TIMEOUT_S", 0.5)
    with pytest.raises(ConfigError, match=r"took over 0\.5 s"):
        make_pool("time.sleep(600)", timeout_s=0.1).check(set())


def test_a_broken_import_is_never_skipped(make_pool):
    with pytest.raises(RewardError, match="cannot be used"):
        score(make_pool("1 / 0", on_error="skip"), "a")


def test_check_refuses_data_sources_that_cannot_be_scored(make_pool):
    with pytest.raises(ConfigError, match="No scorer for the data source 'mine'"):
        make_pool().check({"mine", "openai/gsm8k"})
    with pytest.raises(ConfigError, match="No scorer for the data source 'codecontests'"):
        make_pool().check({"aime2025", "numina_olympiads", "searchR1_nq", "codecontests"})
    assert has_scorer(RewardConfig(), {"openai/gsm8k", "aime2025"})
    assert not has_scorer(RewardConfig(), {"openai/gsm8k", "mine"})
    assert has_scorer(RewardConfig(custom_reward_function={"path": "reward.py"}), {"mine"})


def test_a_process_that_died_between_steps_is_replaced(make_pool):
    pool = make_pool("def compute_score(): return os.getpid()")
    [first] = scores(pool, "a")
    reaper = psutil.Process(int(first)).ppid()
    os.kill(int(first), signal.SIGKILL)
    eventually(lambda: is_gone(reaper))  # The pool learns of the death from it, a moment later.
    assert scores(pool, "a") != [first]


def test_a_process_that_is_stuck_between_calls_cannot_hang_the_pool(make_pool):
    source = """
        async def compute_score():
            asyncio.get_running_loop().call_soon(time.sleep, 600)
            return 1
        """
    pool = make_pool(source, timeout_s=1)
    assert scores(pool, "a") == [1]
    with pytest.raises(RewardError, match="still running"):
        score(pool, "a")


HOLDS_THE_GIL = """
def compute_score():
    child = subprocess.Popen(["sleep", "600"])
    Path(__file__).with_name("pids").write_text(f"{os.getpid()} {child.pid}")
    ctypes.PyDLL(None).sleep(600)
"""


def test_a_submit_does_not_wait_for_an_earlier_one_that_awaits(make_pool):
    pool = make_pool("async def compute_score(solution_str): return await asyncio.sleep(float(solution_str)) or 1")
    slow, cancelled = pool.submit(requests(["600"])), pool.submit(requests(["0.5"]))
    assert cancelled.cancel() and scores(pool, ["0", "1"]) == [1, 1] and not slow.done()


def test_close_kills_a_call_in_flight_and_its_children(make_pool, tmp_path):
    pool = make_pool(HOLDS_THE_GIL)
    future = pool.submit(requests("a"))
    pids = read_pids(tmp_path / "pids")
    pool.close()
    assert is_gone(pids[0])
    assert isinstance(future.exception(30), RewardError)
    eventually(lambda: is_gone(pids[1]))


DRIVER = """
import signal, sys
from verl_lite.config.rewards import RewardConfig
from verl_lite.reward.pool import RewardPool, RewardRequest

for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda *_: None)
pool = RewardPool(RewardConfig(custom_reward_function={"path": sys.argv[1]}, timeout_s=float(sys.argv[2])))
print(pool.submit([RewardRequest("mine", "a", "7", {}, "row 0")]).result()[0].score)
"""


@pytest.fixture
def start_driver(tmp_path):
    drivers = []

    def start(source, timeout_s):
        (tmp_path / "my_reward.py").write_text(IMPORTS + textwrap.dedent(source))
        command = [sys.executable, "-c", DRIVER, str(tmp_path / "my_reward.py"), str(timeout_s)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        drivers.append(subprocess.Popen(command, cwd=Path(__file__).parents[2], start_new_session=True, **pipes))
        return drivers[-1], read_pids(tmp_path / "pids")

    yield start
    for driver in drivers:
        driver.kill()
        driver.wait()


def test_nothing_outlives_a_killed_driver(start_driver):
    driver, pids = start_driver(HOLDS_THE_GIL, 600)
    driver.kill()
    eventually(lambda: all(map(is_gone, pids)))


def test_a_driver_that_ends_with_a_message_unread_leaves_no_traceback(make_pool, capfd):
    pool = make_pool("def compute_score(): return 1")
    scores(pool, "a")
    (process,) = pool._runner._processes
    process.assign(9, (0, requests("a")))
    process.send()
    process.abandon(9)
    eventually(lambda: select.select([process.socket], [], [], 0)[0] and b"idle" in process.socket.recv(999, MSG_PEEK))
    time.sleep(0.5)
    process.socket.close()
    eventually(lambda: is_gone(process.pid))
    assert capfd.readouterr().err == ""


def test_signals_to_the_job_and_a_suspension_leave_the_call_alone(start_driver, tmp_path):
    source = """
        def compute_score():
            Path(__file__).with_name("pids").write_text(str(os.getpid()))
            while not Path(__file__).with_name("go").exists():
                time.sleep(0.01)
            time.sleep(0.2)
            return 1
        """
    driver, [worker] = start_driver(source, 3)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGSTOP):
        os.killpg(driver.pid, number)
        os.kill(worker, number)
    time.sleep(3.5)
    (tmp_path / "go").touch()
    os.kill(driver.pid, signal.SIGCONT)
    os.kill(worker, signal.SIGCONT)
    assert driver.communicate(timeout=60)[0] == "1.0\n"


def test_the_failure_of_a_cancelled_submit_ends_no_other(make_pool):
    pool = make_pool(
        """
        def compute_score(solution_str):
            time.sleep(0.2)
            return 1 / int(solution_str)
        """,
        num_workers=1,
    )
    pool.check({"mine"})
    dropped, wanted = pool.submit(requests(["0"])), pool.submit(requests(["2"]))
    assert dropped.cancel() and wanted.result(30)[0].score == 0.5
