"""Runs that join a two-node Ray which someone else started."""

import json
import secrets
import signal
import time
from contextlib import closing

import psutil
import pytest

from tests.agents.chat import MULTI_TURN, chat_overrides
from tests.runs import ENDLESS, Run, process_tree, send, wait_until
from tests.slurm.sandbox import ADDRESSES, Sandbox, require, steps_done

pytestmark = pytest.mark.slurm
HEAD = f"{ADDRESSES[0]}:6379"
RAY_START = "ray start --block --num-cpus=1 --min-worker-port=0 --max-worker-port=0 --dashboard-agent-listen-port=0"
COUNT_NODES = f"""
from ray._raylet import GcsClient
print(sum(node.state == node.ALIVE for node in GcsClient(address="{HEAD}").get_all_node_info().values()))
"""


@pytest.fixture(scope="module")
def cluster():
    require("mount")
    with closing(Sandbox()) as sandbox:
        sandbox.env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32), "RAY_worker_niceness": "0"}
        start_node(sandbox, ADDRESSES[0], "--head", "--include-dashboard=false")
        yield sandbox


@pytest.fixture
def second_node(cluster, tmp_path):
    """It has a disk of its own at tmp_path/local. Each test gets a new node, since some destroy theirs."""
    (tmp_path / "local").mkdir()
    own_disk = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs tmpfs "$0" && exec "$@"', tmp_path / "local"]
    node = start_node(cluster, ADDRESSES[1], f"--address={HEAD}", prefix=own_disk)
    wait_until(lambda: live_nodes(cluster) == 2)  # Ray takes a while to give up on an earlier test's node.
    yield node
    processes, raylets = process_tree(node.pid), raylets_of(node)
    send(processes, signal.SIGCONT)
    send(raylets, signal.SIGTERM)  # It signs off, which saves that wait.
    psutil.wait_procs(raylets, timeout=1)
    send(processes, signal.SIGKILL)


def live_nodes(sandbox):
    return int(sandbox.run("python", "-c", COUNT_NODES))


def start_node(sandbox, address, *options, prefix=()):
    log = sandbox.folder / f"ray-{secrets.token_hex(4)}.log"
    started = sandbox.start(*prefix, *RAY_START.split(), f"--node-ip-address={address}", *options, log=log)
    wait_until(lambda: "will now block" in log.read_text() or started.poll() is not None, explain=log.read_text)
    assert started.poll() is None, log.read_text()
    return psutil.Process(started.pid)


def raylets_of(node):
    return [process for process in node.children() if process.name() == "raylet"]


def launch(cluster, tiny, run, log, *more):
    overrides = tiny.overrides(run, "trainer.nnodes=2", *more)
    return cluster.start("python", "-m", "verl_lite.main_ppo", *overrides, log=log, env={"RAY_ADDRESS": HEAD})


def kill_raylet(node):
    send(raylets_of(node), signal.SIGKILL)


def freeze(node):
    send(process_tree(node.pid), signal.SIGSTOP)


def test_ray_address_puts_even_a_one_node_run_on_the_cluster_and_leaves_it_up(cluster, tiny, tmp_path):
    run, log = tmp_path / "run", tmp_path / "log"
    wait_until(lambda: live_nodes(cluster) == 1)
    trainer = launch(cluster, tiny, run, log, "trainer.nnodes=1")
    wait_until(lambda: (run / "workers.json").exists() or trainer.poll() is not None, explain=log.read_text)
    assert "gcs_server" not in [process.name() for process in psutil.Process(trainer.pid).children(recursive=True)]
    assert trainer.wait(120) == 0, log.read_text()
    assert steps_done(run) == 2
    assert live_nodes(cluster) == 1


# An agent that also tries a key which it has made up.
PRYING = """
import urllib.error
from tests.agents.plain_agents import ask, forgetful

def agent(base_url, api_key, messages, ground_truth):
    try:
        ask(base_url, "sk-made-up", messages)
    except urllib.error.HTTPError as error:
        return forgetful(base_url, api_key, messages, ground_truth) | {"status": error.code}
"""


def test_agents_run_on_both_nodes_and_need_a_live_key(cluster, second_node, tiny, tmp_path):
    run, log = Run(tmp_path / "run"), tmp_path / "log"
    (tmp_path / "prying.py").write_text(PRYING)
    settings = [*chat_overrides(tmp_path), "reward.custom_reward_function.path=null", "trainer.nnodes=1"]
    settings += [f"{MULTI_TURN}={{agent: {{path: {tmp_path}/prying.py}}, nodes: all, num_workers: 1}}"]
    settings += [f"trainer.rollout_data_dir={run.folder}/rollouts"]
    assert launch(cluster, tiny, run.folder, log, *settings).wait(180) == 0, log.read_text()
    assert {line["status"] for line in run.responses()} == {401}
    assert len({line["node"] for line in run.responses()}) == 2


def test_a_run_folder_that_is_not_shared_is_refused(cluster, second_node, tiny, tmp_path):
    run, log = tmp_path / "local", tmp_path / "log"
    assert launch(cluster, tiny, run, log).wait(120) == 2, log.read_text()
    refusal = log.read_text().splitlines()[-1]
    assert refusal.startswith(f"Refused: trainer.default_local_dir={run} is not shared with")
    assert ADDRESSES[1] in refusal and ADDRESSES[0] not in refusal
    assert "Traceback" not in log.read_text() and not steps_done(run)


@pytest.mark.parametrize(("fault", "ranks", "named"), [(freeze, [1], "rank 1"), (kill_raylet, [2, 3], "ranks 2, 3")])
def test_ranks_go_node_by_node_and_a_lost_node_is_named(cluster, second_node, tiny, tmp_path, fault, ranks, named):
    run, log = tmp_path / "run", tmp_path / "log"
    trainer = launch(cluster, tiny, run, log, ENDLESS, f"trainer.n_gpus_per_node={len(ranks)}")
    wait_until(lambda: steps_done(run) or trainer.poll() is not None, explain=log.read_text)
    assert trainer.poll() is None, log.read_text()
    pids = {process.pid for process in process_tree(second_node.pid)}
    workers = json.loads((run / "workers.json").read_text())
    assert [worker["rank"] for worker in workers if worker["pid"] in pids] == ranks

    fault(second_node)
    since = time.monotonic()
    wait_until((run / "failure.json").exists, 45, log.read_text)
    print(f"{fault.__name__}: failure.json after {time.monotonic() - since:.1f} s")
    assert trainer.wait(60) == 3, log.read_text()
    print(f"{fault.__name__}: exit after {time.monotonic() - since:.1f} s")

    failure = json.loads((run / "failure.json").read_text())
    assert (failure["kind"], failure["rank"]) == ("node_lost", ranks[0]), log.read_text()
    assert f"({ADDRESSES[1]}) is lost, with {named}:" in failure["message"]
    assert log.read_text().rstrip().endswith(failure["message"]), log.read_text()
