"""Each kind of fault on real Ray workers. The limits are generous: benchmarks/faults.py measures the real times."""

import os
import signal
import time
from datetime import timedelta
from functools import partial

import numpy as np
import psutil
import pytest

from tests.controller.faulty import Faulty
from tests.runs import alive, wait_until
from verl_lite import ClusterError, WorkerError
from verl_lite.controller import Batch, RayWorkerGroup, WatchdogConfig

pytestmark = pytest.mark.long

IMPATIENT = WatchdogConfig(warn_after_s=1, stall_timeout_s=3)


def failure_of(action, watchdog=None, workers=2):
    with RayWorkerGroup({"role": Faulty}, workers_per_node=workers, watchdog=watchdog) as group:
        pids, group.step, start = [worker["pid"] for worker in group.describe_workers()], 17, time.monotonic()
        with pytest.raises(WorkerError) as caught:
            action(group)
        assert time.monotonic() - start < 30
        wait_until(lambda: not any(map(alive, pids)), 10)
        with pytest.raises(WorkerError):
            group["role"].environment()
    failure = caught.value.failure
    assert failure.step == 17
    assert failure.rank is None or (failure.pid == pids[failure.rank] and failure.host)
    return failure


@pytest.mark.parametrize(
    ("fault", "kind", "evidence"),
    [
        ("raise", "raised", ["ValueError: planted", "in fail"]),
        ("sys.exit", "raised", ["SystemExit: 7", "faulty.py"]),
        ("os._exit", "died", ["exited with code 7"]),
        ("SIGKILL", "died", ["killed by SIGKILL", "GiB"]),
        ("SIGSEGV", "died", ["killed by SIGSEGV", "string_at"]),
        ("SIGBUS", "died", ["killed by SIGBUS", "in work"]),
        ("SIGABRT", "died", ["killed by SIGABRT", "in work"]),
        ("SIGSTOP", "stalled", ["rank 1 is stopped"]),
        ("skipped", "deadlock", ["Rank 1 returned without", "rank 0: reached collective 2, all_reduce", "in reduce"]),
    ],
)
def test_the_faulty_rank_is_named_while_its_peer_waits(fault, kind, evidence):
    failure = failure_of(lambda group: group["role"].work(fault))
    assert (failure.kind, failure.rank, failure.method) == (kind, 1, "role.work")
    assert failure.signal == (fault if kind == "died" and fault.startswith("SIG") else None)
    assert [words for words in evidence if words not in str(failure)] == []


@pytest.mark.parametrize(("fault", "call"), [("another collective", "barrier"), ("another size", "all_reduce of 4000")])
def test_a_mismatch_is_proven_with_no_timeout(fault, call):
    failure = failure_of(lambda group: group["role"].work(fault))
    assert failure.kind == "deadlock"
    assert "rank 0: all_reduce of 4 x float32 at" in failure.message
    assert f"rank 1: {call}" in failure.message
    assert "faulty.py:" in failure.message


def test_ranks_that_wait_in_different_groups():
    failure = failure_of(lambda group: group["role"].cross_groups())
    assert failure.kind == "deadlock"
    assert "waiting for rank 0" in failure.message and "waiting for rank 1" in failure.message


@pytest.mark.parametrize("fault", ["skipped", "another size"])
def test_collectives_from_another_thread_are_part_of_the_proofs(fault):
    failure = failure_of(lambda group: group["role"].in_another_thread(fault))
    assert failure.kind == "deadlock" and "all_reduce of 4 x float32" in failure.message


def test_a_deadlock_in_backward_is_proven():
    failure = failure_of(lambda group: group["role"].in_backward())
    assert (failure.kind, failure.rank) == ("deadlock", 1) and "in <lambda>" in failure.stacks[0]


def test_a_stall_is_blamed_on_the_device_that_is_behind_and_not_on_the_host_that_waits_for_it():
    failure = failure_of(lambda group: group["role"].behind_its_host(), WatchdogConfig(stall_timeout_s=5))
    assert (failure.kind, failure.rank) == ("stalled", 1)


def test_what_a_worker_is_set_up_with(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "not-for-command-lines")
    with RayWorkerGroup({"role": Faulty}, workers_per_node=2) as group:
        settings = group["role"].settings("HF_TOKEN")[0]
        worker = psutil.Process(group.describe_workers()[0]["pid"])
        assert "not-for-command-lines" not in " ".join(worker.cmdline() + worker.parent().cmdline())
    assert settings == {"timeout": timedelta(days=1), "backward threads": False, "HF_TOKEN": "not-for-command-lines"}


def test_an_interface_that_does_not_exist_is_named_before_any_role_is_built():
    with pytest.raises(WorkerError) as caught:
        RayWorkerGroup({"role": Faulty}, workers_per_node=2, env={"GLOO_SOCKET_IFNAME": "absent0"})
    failure = caught.value.failure
    assert (failure.kind, failure.method) == ("raised", "connecting")
    assert f"ranks 0, 1 on {failure.host} (127.0.0.1): GLOO_SOCKET_IFNAME=absent0" in failure.message
    assert "it has lo (127.0.0.1" in failure.message


def test_an_unpaired_collective_fails_the_call_although_every_rank_returned():
    failure = failure_of(lambda group: group["role"].extra_broadcast())
    assert (failure.kind, failure.rank) == ("deadlock", 1)


@pytest.mark.parametrize(("fault", "workers"), [("sleep", 3), ("spin", 2), ("hold the GIL", 2)])
def test_a_stall_warns_and_then_names_the_rank_that_the_others_wait_for(fault, workers, caplog):
    failure = failure_of(lambda group: group["role"].work(fault), IMPATIENT, workers)
    assert (failure.kind, failure.rank) == ("stalled", 1)
    assert "in reduce" in failure.stacks[0] and "in reduce" not in failure.stacks[1] and "in work" in failure.stacks[1]
    assert str(failure).count("Stack of") == 2
    assert "The others wait for rank 1" in caplog.text and "Stack of" in caplog.text


def test_a_death_interrupts_a_driver_that_is_busy_elsewhere():
    def kill_and_sleep(group):
        os.kill(group.describe_workers()[1]["pid"], signal.SIGKILL)
        time.sleep(60)

    failure = failure_of(kill_and_sleep)
    assert (failure.kind, failure.rank, failure.signal, failure.method) == ("died", 1, "SIGKILL", None)


@pytest.mark.parametrize(("fault", "kind"), [("raise", "raised"), ("SIGKILL", "died")])
def test_a_fault_at_start_up(fault, kind):
    with pytest.raises(WorkerError) as caught:
        RayWorkerGroup({"role": partial(Faulty, fault)}, workers_per_node=2)
    failure = caught.value.failure
    assert (failure.kind, failure.rank, failure.method) == (kind, 1, "role.__init__")


def test_healthy_work_is_dispatched_and_never_blamed():
    with RayWorkerGroup({"role": Faulty}, workers_per_node=2, watchdog=IMPATIENT) as group:
        assert group["role"].environment() == ("0", "2")
        doubled = group["role"].double(Batch({"x": np.arange(5)}))
        assert doubled["x"].tolist() == [0, 2, 4, 6, 8] and set(doubled["rank"]) == {0, 1}
        assert group["role"].double(Batch({"x": np.arange(1)}))["x"].tolist() == [0]
        assert group["role"].long_and_healthy(5) == [0, 1]
        group["role"].in_the_background(2)
        assert group["role"].background_result() == [2, 2]
        for seconds in np.random.default_rng(0).exponential(0.003, (200, 2)):
            assert group["role"].uneven(seconds) == [3, 3]
        with pytest.raises(AttributeError, match="no @register method 'missing'"):
            group["role"].missing()


def test_a_missing_node_gives_wanted_against_available():
    from verl_lite.controller import cluster

    cluster.connect()
    with pytest.raises(ClusterError, match=r"wanted: +2 node.*\n.*available: 1 node"):
        RayWorkerGroup({}, nodes=2, watchdog=WatchdogConfig(cluster_timeout_s=1))
