"""`python -m verl_lite.main_ppo` as a process: its output, its exit codes, signals, and what it leaves behind."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from tests.planted import plant
from tests.runs import ENDLESS, VARIED, Run, alive, launched, process_tree, relative_gap, send, wait_until

pytestmark = pytest.mark.long


@pytest.fixture
def running(tiny, tmp_path):
    """A run that has finished a step: (its process, its folder, its log)."""

    @contextmanager
    def start(*more):
        run, log = Run(tmp_path / "run"), tmp_path / "log"
        with launched(tiny.overrides(run.folder, *VARIED, ENDLESS, *more), log) as process:
            wait_until(lambda: run.metrics or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            started = process_tree(process.pid)
            try:
                yield process, run, log
            finally:
                send(started, signal.SIGKILL)

    return start


def test_a_killed_worker_ends_the_log_with_its_cause_and_a_suspension_blames_nobody(running):
    with running("trainer.n_gpus_per_node=2", "watchdog.stall_timeout_s=5") as (process, run, log):
        process.send_signal(signal.SIGSTOP)
        time.sleep(7)
        steps = len(run.metrics)
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: len(run.metrics) > steps + 2 or process.poll() is not None)
        assert process.poll() is None, log.read_text()

        os.kill(run.pids[1], signal.SIGKILL)
        assert process.wait(60) == 3
        assert not any(map(alive, run.pids))
    assert set(run.failure) == {"kind", "rank", "host", "pid", "method", "step", "signal", "message", "stacks"}
    assert [run.failure[key] for key in ("kind", "rank", "pid", "signal")] == ["died", 1, run.pids[1], "SIGKILL"]
    assert log.read_text().rstrip().endswith(run.failure["message"])
    assert "(raylet)" not in log.read_text()


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_worker_outlives_the_driver_even_in_the_middle_of_a_method(number, code, running, tmp_path):
    with running(plant(tmp_path / "run", "sleep", call=2)) as (process, run, log):
        wait_until(lambda: '"times": 0' in (run.folder / "plant.json").read_text())
        process.send_signal(number)
        assert process.wait(60) == code
        wait_until(lambda: not any(map(alive, run.pids)), 30)
    assert "Traceback" not in log.read_text()


def test_sigterm_saves_and_the_saved_config_resumes_to_the_same_weights(running, train, tmp_path):
    with running() as (process, run, log):
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    stopped = run.metrics[-1]["step"]
    assert f"Saved {run.folder}/global_step_{stopped}" in log.read_text().splitlines()[-1]

    finish = [f"trainer.total_training_steps={stopped + 2}", "trainer.save_freq=9999"]
    with launched(["--config-path", run.folder, "--config-name", "config", *finish], log) as process:
        assert process.wait(180) == 0, log.read_text()
    assert [line["step"] for line in run.metrics] == list(range(1, stopped + 3))
    assert relative_gap(run.saved(stopped + 2), train(*VARIED, *finish).saved(stopped + 2)) == 0
    assert re.search(r"^step \d+/\d+  reward [\d.]+ .* left$", log.read_text(), re.MULTILINE)
    assert "Next:" in log.read_text() and not re.search(r"\x1b|Warning|INFO|\(\w+ pid=", log.read_text())


def test_a_second_signal_does_not_wait_for_the_step(running, tmp_path):
    with running(plant(tmp_path / "run", "sleep", call=2)) as (process, run, log):
        wait_until(lambda: '"times": 0' in (run.folder / "plant.json").read_text())
        process.send_signal(signal.SIGUSR1)
        wait_until(lambda: "Got SIGUSR1" in log.read_text())
        process.send_signal(signal.SIGUSR1)
        assert process.wait(60) == 128 + signal.SIGUSR1
    assert not list(run.folder.glob("global_step_*"))


@pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")
def test_a_local_run_stays_on_loopback(tiny, tmp_path):
    trace, overrides = tmp_path / "trace", tiny.overrides(tmp_path / "run", "trainer.n_gpus_per_node=2")
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=bind,connect,sendto", "-s", "0", "-o", trace]
    command = [*strace, sys.executable, "-m", "verl_lite.main_ppo", *overrides]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"HOME": str(tmp_path)})
    assert done.returncode == 0, done.stderr
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert "127.0.0.1" in {address.removeprefix("::ffff:") for address in addresses}
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_ray_is_sized_to_the_cpus_that_the_process_may_use():
    script = """
import os
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
import ray
from verl_lite.controller import cluster
cluster.connect()
print(ray.cluster_resources()["CPU"])
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "1.0"


def test_a_group_that_outlives_its_ray_fails_and_starts_no_other():
    script = """
import time, ray
from verl_lite import WorkerError
from verl_lite.controller import RayWorkerGroup, cluster
try:
    with RayWorkerGroup({}):
        cluster.disconnect()
        time.sleep(60)
except WorkerError:
    print("failed", ray.is_initialized())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split()[-2:] == ["failed", "False"]
