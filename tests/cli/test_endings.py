"""Endings that lie outside the workers: the driver, its output and Ray itself. `-rP` shows how long they took."""

import os
import signal
import subprocess
import sys
import time

import pytest

from tests.runs import ENDLESS, MODEL, ROOT, VARIED, Run, alive, launched, process_tree, send, wait_until

pytestmark = pytest.mark.long

UNRULY = f"{MODEL}.external_lib=tests.trainer.unruly"
STALL = ("watchdog.stall_timeout_s=5", "watchdog.warn_after_s=2")


def exit_code_after_a_step(process, run, name):
    wait_until(lambda: run.metrics or process.poll() is not None)
    since, code = time.monotonic(), process.wait(120)
    print(f"{name}: exit {code}, {time.monotonic() - since:.1f} s after the first step")
    return code


def one_named(name, process):
    (found,) = [one for one in process_tree(process.pid) if one.name() == name]
    return found


@pytest.mark.parametrize("name", ["sleeps", "cannot_be_interrupted"])
def test_a_hung_estimator_ends_the_run_and_all_its_processes(name, tiny, tmp_path):
    run, log = Run(tmp_path / "run"), tmp_path / "log"
    with launched(tiny.overrides(run.folder, UNRULY, *STALL, f"algorithm.adv_estimator={name}"), log) as process:
        wait_until(lambda: run.metrics, explain=log.read_text)
        started = process_tree(process.pid)
        assert exit_code_after_a_step(process, run, name) == 3, log.read_text()
    assert [run.failure[key] for key in ("kind", "pid", "step")] == ["stalled", process.pid, 2]
    assert f" in {name}" in run.failure["stacks"]["driver"]
    assert log.read_text().rstrip().endswith(run.failure["message"])
    wait_until(lambda: not any(alive(one.pid) for one in started), 10)


@pytest.mark.parametrize(("stdout", "code"), [("closed", 0), ("no reader", 0), ("full disk", 0), ("full pipe", 3)])
def test_an_stdout_that_takes_nothing(stdout, code, tiny, tmp_path):
    """The estimator and the reward function print too. stderr goes to the same place."""
    (tmp_path / "loud.py").write_text("def compute_score(solution_str): return print(solution_str) or 1")
    settings = [
        UNRULY,
        *STALL,
        "algorithm.adv_estimator=prints",
        f"reward.custom_reward_function.path={tmp_path}/loud.py",
    ]
    run, (reader, writer) = Run(tmp_path / "run"), os.pipe()
    command = [
        sys.executable,
        "-m",
        "verl_lite.main_ppo",
        *tiny.overrides(run.folder, *settings, "trainer.save_freq=2"),
    ]
    redirect = {"closed": ">&- 2>&-", "full disk": "&> /dev/full"}.get(stdout, "2>&1")
    process = subprocess.Popen(["bash", "-c", f'exec "$@" {redirect}', "-", *command], stdout=writer, cwd=ROOT)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        if stdout == "no reader":
            pipe.close()
        try:
            assert exit_code_after_a_step(process, run, stdout) == code, run.lines("events.jsonl")
        finally:
            send(process_tree(process.pid) if process.poll() is None else [], signal.SIGKILL)
    if code:
        assert run.failure["kind"] == "stalled" and " in prints" in run.failure["stacks"]["driver"]
        assert "warning" in [event["kind"] for event in run.lines("events.jsonl")]
    else:
        assert (run.folder / "global_step_2").is_dir()


def test_a_killed_gcs(tiny, tmp_path):
    run, log = Run(tmp_path / "run"), tmp_path / "log"
    with launched(tiny.overrides(run.folder, *VARIED, ENDLESS), log) as process:
        wait_until(lambda: run.metrics, explain=log.read_text)
        started = process_tree(process.pid)
        one_named("gcs_server", process).kill()
        assert exit_code_after_a_step(process, run, "GCS") == 3, log.read_text()
    assert run.failure["kind"] == "node_lost" and "GCS" in run.failure["message"]
    assert log.read_text().rstrip().endswith(run.failure["message"])
    wait_until(lambda: not any(alive(one.pid) for one in started), 10)


@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_a_restart_replaces_a_private_ray_that_was_lost(name, tiny, tmp_path):
    run, log = Run(tmp_path / "run"), tmp_path / "log"
    settings = [*VARIED, ENDLESS, "trainer.max_restarts=1", "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
    with launched(tiny.overrides(run.folder, *settings), log) as process:
        wait_until(lambda: run.metrics, explain=log.read_text)
        one_named(name, process).kill()
        wait_until(lambda: "Resumed from" in log.read_text() or process.poll() is not None, explain=log.read_text)
        steps = len(run.metrics)
        wait_until(lambda: len(run.metrics) > steps + 1 or process.poll() is not None, explain=log.read_text)
        assert process.poll() is None, log.read_text()


def test_after_sighup_nothing_of_the_run_is_left(tiny, tmp_path):
    run, log = Run(tmp_path / "run"), tmp_path / "log"
    with launched(tiny.overrides(run.folder, *VARIED, ENDLESS), log) as process:
        wait_until(lambda: run.metrics, explain=log.read_text)
        started, head = process_tree(process.pid), one_named("gcs_server", process).environ()
        assert head["RAY_AUTH_MODE"] == "token"
        titled = [one for one in started if one.name().startswith("ray::")]
        assert titled and all(one.environ().get("VERL_LITE_RAY") == head["HOME"] for one in titled)
        process.send_signal(signal.SIGHUP)
        assert process.wait(60) == -signal.SIGHUP
    wait_until(
        lambda: not any(alive(one.pid) for one in started), 10, lambda: [one for one in started if alive(one.pid)]
    )
    assert not os.path.exists(head["HOME"])


def test_each_worker_takes_the_gpu_that_ray_assigned_even_where_ray_does_not_hide_the_others():
    script = """
import os, ray
from functools import partial
from verl_lite.controller import RayWorkerGroup, WorkerDict, register
ray.init = partial(ray.init, num_gpus=2)
form = RayWorkerGroup._form_process_group
RayWorkerGroup._form_process_group = lambda group, nodes, device, set_up: form(group, nodes, "cpu", set_up)
class Role:
    @register()
    def visible(self):
        return os.environ["CUDA_VISIBLE_DEVICES"]
with RayWorkerGroup({"role": Role}, workers_per_node=2, device="cuda") as group:
    print(*sorted(group["role"].visible()))
"""
    env = os.environ | {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1", "CUDA_VISIBLE_DEVICES": "5,7"}
    assert subprocess.check_output([sys.executable, "-c", script], text=True, env=env).split()[-2:] == ["5", "7"]
