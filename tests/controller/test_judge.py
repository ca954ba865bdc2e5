import signal

import pytest

from verl_lite.controller.watchdog.judge import judge
from verl_lite.controller.watchdog.observations import (
    Collective,
    CollectiveLog,
    Exit,
    Group,
    NodeMemory,
    NodeView,
    Process,
    Raised,
    RankView,
    Snapshot,
)
from verl_lite.trainer.health import add_memory_advice

RESET = Raised(1.0, "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer", "trace")
WORLD = Group("0", (0, 1, 2))


def verdict(*ranks, nodes=None, memory=None, **times):
    views = [
        RankView(rank, "node", **{"process": Process(pid=rank), "running": True} | v) for rank, v in enumerate(ranks)
    ]
    nodes = nodes or [NodeView("node", range(len(ranks)), memory or NodeMemory())]
    return judge(Snapshot(views, nodes, "actor.update", **times), stall_timeout_s=300)


def killed(number, time=2.0, **more):
    return {"process": Process(exit=Exit(time, -number, **more))}


def at(number, signature="all_reduce", digest=None):
    collective = Collective(number, signature, "file.py:1", number if digest is None else digest)
    return {"process": Process(collectives=CollectiveLog({WORLD: (collective,)}))}


def test_a_reset_connection_waits_for_its_cause_and_stands_only_when_none_shows():
    assert verdict({"raised": RESET}, {}) is None
    assert verdict({"raised": RESET}, killed(signal.SIGSEGV)).rank == 1
    assert verdict({"raised": RESET}, {}, failing_for_s=3).rank == 0


def test_the_earliest_cause_is_blamed():
    assert verdict(killed(signal.SIGABRT, 2.5), killed(signal.SIGKILL, 2.0)).signal == "SIGKILL"


def test_a_reset_connection_is_not_blamed_while_another_node_is_silent():
    def with_silence(seconds):
        nodes = [NodeView("a", range(1)), NodeView("b", range(1, 3), silent_for_s=seconds)]
        return verdict({"raised": RESET}, {}, {}, nodes=nodes, failing_for_s=seconds)

    assert with_silence(5) is None
    assert with_silence(11).kind == "node_lost"
    assert "Node b is lost, with ranks 1, 2" in with_silence(11).message


@pytest.mark.parametrize(
    ("number", "memory", "words"),
    [
        (signal.SIGKILL, NodeMemory(oom_kills=1), "ppo_max_token_len_per_gpu"),
        (signal.SIGKILL, NodeMemory(), "no OOM kill"),
        (signal.SIGBUS, NodeMemory(shm_free=0), "--shm-size"),
    ],
)
def test_the_evidence_decides_the_explanation(number, memory, words):
    failure = verdict(killed(number), memory=memory)
    add_memory_advice(failure)
    assert words in failure.message
    assert ("Memory ran out in actor.update" in failure.message) == bool(memory.oom_kills)


def test_a_rank_that_is_merely_behind_is_no_deadlock_but_is_the_suspect_of_a_stall():
    assert verdict(at(9), at(8), at(9), idle_for_s=299) is None
    assert verdict(at(9), at(8), at(9), idle_for_s=300).rank == 1


def test_the_odd_one_out_is_blamed_for_a_mismatch():
    failure = verdict(at(9), at(9), at(9, "all_gather", digest=1))
    assert (failure.kind, failure.rank) == ("deadlock", 2)
    assert "ranks 0, 1: all_reduce" in failure.message


def test_a_mismatch_that_has_left_the_log_still_shows_in_the_digest():
    assert "before its collective 9" in verdict(at(9), at(9, digest=1), at(9)).message
