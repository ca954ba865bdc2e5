"""The shipped templates on a real Slurm."""

import json
import os
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from tests.runs import ENDLESS, ROLLOUT, ROOT, VARIED, Run, wait_until
from tests.slurm.sandbox import Sandbox, require, steps_done
from tests.slurm.slurm_cluster import Job, start_slurm

pytestmark = pytest.mark.slurm
TEMPLATES = ROOT / "recipes" / "slurm"
ODD_NAME = """two  words, "quoted" $HOME `id` it's *"""
ODD_OVERRIDE = "trainer.project_name='" + ODD_NAME.replace("'", "\\'") + "'"
# Every worker imports this, and so reports where it runs.
WITNESS = """
import json, os, pathlib
seen = {name: os.environ.get(name) for name in ("HOME", "SLURMD_NODENAME")}
allocation = [os.environ.get(f"SLURM_{name}_ON_NODE") for name in ("CPUS", "GPUS")]
pathlib.Path(__file__).with_name(f"allocation-{os.environ['RANK']}.json").write_text(json.dumps(allocation))
pathlib.Path(__file__).with_name(f"seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))
"""
NODE_WITNESS = """
import os, pathlib
pathlib.Path(__file__).with_name(f"node-of-{os.getpid()}").write_text(os.environ["SLURMD_NODENAME"])
"""
WITH_WITNESS = "actor_rollout_ref.model.external_lib=witness"
# Holds the first step until the test has signalled, however fast the machine is.
GATED_REWARD = """
import pathlib, time, zlib

def compute_score(solution_str):
    here = pathlib.Path(__file__).parent
    while (here / "run" / "workers.json").exists() and not (here / "open").exists():
        (here / "waiting").touch()
        time.sleep(0.05)
    return zlib.crc32(solution_str.encode()) % 100 / 100
"""


@pytest.fixture(scope="module")
def cluster():
    require("munged", "slurmctld", "slurmd", "sbatch")
    with closing(Sandbox()) as sandbox:
        (sandbox.folder / "witness.py").write_text(WITNESS)
        start_slurm(sandbox)
        yield sandbox


@pytest.fixture
def slurm(cluster):
    """However a job ends, it must leave no process and no folder."""

    def leftovers():
        names = [process.info["name"] for process in cluster.processes()]
        return [name for name in names if not name.startswith(("slurm", "munge"))] + [*cluster.folder.glob("verl-*")]

    yield cluster
    cluster.run("scancel", "--partition=main")
    wait_until(lambda: not leftovers(), 20, leftovers)


def by_hand(slurm, template, overrides, env=None):
    return Job.queued_by(slurm, "sbatch", "--cpus-per-task=1", TEMPLATES / f"{template}.sbatch", *overrides, env=env)


def seen_by(slurm, rank):
    return json.loads((slurm.folder / f"seen-{rank}.json").read_text())


def saved_config(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_a_submitted_job_trains_on_both_nodes_and_resumes_after_the_warning(slurm, tiny, tmp_path):
    run = tmp_path / "run"
    (tmp_path / "gated.py").write_text(GATED_REWARD)
    more = ["trainer.nnodes=2", "trainer.total_training_steps=3", ODD_OVERRIDE, WITH_WITNESS]
    overrides = tiny.overrides(run, *more, f"reward.custom_reward_function.path={tmp_path}/gated.py")
    options = ["--config-only", "--cpus-per-task=1", "--time=30", "--sbatch=--comment=it's two words"]
    job = Job.queued_by(slurm, "python", "-m", "verl_lite", "submit", *options, *overrides)
    job.wait_until((tmp_path / "waiting").exists)
    assert job.field("TimeLimit") == "00:30:00"

    slurm.run("scancel", "--batch", "--signal=USR1", job.id)  # What --signal=B:USR1 sends.
    job.wait_until(lambda: "Got SIGUSR1" in job.log())
    (tmp_path / "open").touch()

    assert job.exit_code() == 0, job.log()
    assert job.field("Restarts") == "1"
    assert f"Saved {run}/global_step_1" in job.log().partition("Requeueing")[0]
    assert f"Resumed from {run}/global_step_1" in job.log().partition("Requeueing")[2]
    assert [json.loads(line)["step"] for line in (run / "metrics.jsonl").read_text().splitlines()] == [1, 2, 3]
    assert saved_config(run)["trainer"]["project_name"] == ODD_NAME
    for rank, node in enumerate(["node1", "node2"]):
        assert seen_by(slurm, rank) == {"HOME": str(slurm.home), "SLURMD_NODENAME": node}


def test_a_separate_rollout_runs_on_the_other_node_and_is_replaced_there(slurm, tiny, tmp_path):
    """The recipe's own preset, scaled down."""
    (slurm.folder / "nodes.py").write_text(NODE_WITNESS)
    smaller = [f"{ROLLOUT}.name=hf", "trainer.n_gpus_per_node=1", "actor_rollout_ref.model.external_lib=nodes"]
    overrides = tiny.overrides(tmp_path, *VARIED, ENDLESS, *smaller)
    options = ["--config-only", "--cpus-per-task=1", "--config-name=gsm8k_separate_async"]
    job, run = Job.queued_by(slurm, "python", "-m", "verl_lite", "submit", *options, *overrides), Run(tmp_path)
    job.wait_until(lambda: len(run.metrics) > 3)
    trainer, rollout = run.pids
    os.kill(rollout, signal.SIGKILL)
    job.wait_until(lambda: run.events("restart"))
    steps = len(run.metrics)
    job.wait_until(lambda: len(run.metrics) > steps + 3)

    nodes = [(slurm.folder / f"node-of-{pid}").read_text() for pid in (trainer, rollout, run.pids[1])]
    assert run.pids[0] == trainer and nodes[0] != nodes[1] == nodes[2]
    assert 0 < max(line["training/off_policy/trajectory_staleness_worst/max"] for line in run.metrics) < 8


def test_a_killed_worker_fails_the_job_and_the_report_ends_its_log(slurm, tiny, tmp_path):
    job = by_hand(slurm, "multi_node", tiny.overrides(tmp_path, ENDLESS))
    job.wait_until(lambda: steps_done(tmp_path))
    token = check_ray_is_private(slurm)

    os.kill(json.loads((tmp_path / "workers.json").read_text())[1]["pid"], signal.SIGKILL)

    assert job.exit_code() == 3, job.log()
    failure = json.loads((tmp_path / "failure.json").read_text())
    assert (failure["kind"], failure["rank"], failure["signal"]) == ("died", 1, "SIGKILL")
    assert job.log().rstrip().endswith(failure["message"]), job.log()
    assert job.field("Restarts") == "0"
    assert token not in job.log()


def check_ray_is_private(slurm):
    processes = slurm.processes()
    (head,) = [process.environ() for process in processes if process.info["name"] == "gcs_server"]
    token = head["RAY_AUTH_TOKEN"]
    assert head["RAY_AUTH_MODE"] == "token" and len(token) == 64
    assert not any(token in word for process in processes for word in process.info["cmdline"] or [])
    assert head["HOME"] != str(slurm.home) and Path(head["HOME"], "ray_bootstrap_config.yaml").exists()
    return token


def test_the_single_node_template_trains_and_a_cancelled_job_is_not_requeued(slurm, tiny, tmp_path):
    stale = {"RAY_ADDRESS": "127.0.0.2:1"}  # Left in the submitting shell, and not this job's.
    job = by_hand(slurm, "single_node", tiny.overrides(tmp_path, ENDLESS, ODD_OVERRIDE, WITH_WITNESS), env=stale)
    job.wait_until(lambda: steps_done(tmp_path) >= 2)
    assert saved_config(tmp_path)["trainer"]["project_name"] == ODD_NAME
    assert seen_by(slurm, 0)["HOME"] == str(slurm.home)

    slurm.run("scancel", job.id)  # Every process of the job gets SIGTERM, Ray's too.

    assert job.exit_code() == 128 + signal.SIGTERM, job.log()
    assert f"Stopped by SIGTERM. Saved {tmp_path}/global_step_" in job.log() and "Requeueing" not in job.log()


@pytest.mark.parametrize("template", ["single_node", "multi_node"])
def test_a_preempted_job_saves_in_its_grace_time_and_is_requeued(slurm, tiny, tmp_path, template):
    job = by_hand(slurm, template, tiny.overrides(tmp_path, ENDLESS))
    job.wait_until(lambda: steps_done(tmp_path))
    slurm.run("sbatch", "--partition=urgent", "--exclusive", "--nodes=2", "--wrap=true")
    job.wait_until(lambda: "Requeueing job" in job.log())
    assert f"Saved {tmp_path}/global_step_" in job.log() and not (tmp_path / "failure.json").exists()
    job.wait_until(lambda: "Resumed from" in job.log())


def test_every_node_gets_its_whole_allocation_and_a_thin_one_is_warned_of(slurm, tiny, tmp_path):
    """The job's GPUs are a total, which the other nodes alone cannot meet."""
    overrides = tiny.overrides(tmp_path, WITH_WITNESS, "trainer.total_training_steps=1")
    job = Job.queued_by(slurm, "sbatch", "--gpus=4", "--exclusive", TEMPLATES / "multi_node.sbatch", *overrides)
    assert job.exit_code() == 0, job.log()
    assert [json.loads((slurm.folder / f"allocation-{rank}.json").read_text()) for rank in (0, 1)] == [["32", "2"]] * 2
    assert "32 CPUs and 3200 MiB a node are little for 2 GPU(s)" in job.log()


def test_a_node_whose_ray_cannot_start_ends_the_job_with_the_reason(slurm, tmp_path):
    python = tmp_path / "python"
    python.write_text(
        '#!/bin/sh\ncase "$*" in *--address=*) echo "no Ray on this node"; exit 1;; esac\nexec "$REAL" "$@"\n'
    )
    python.chmod(0o755)
    job = by_hand(slurm, "multi_node", [], env={"VERL_LITE_PYTHON": str(python), "REAL": sys.executable})
    assert job.exit_code() == 2, job.log()
    assert "no Ray on this node\nfailed on node2" in job.log()
    assert "Ray started on 0 of 1 node(s)" in job.log().splitlines()[-1]


def test_the_doctor_examines_both_nodes(slurm):
    settings = ["trainer.nnodes=2", "trainer.device=cpu", WITH_WITNESS]
    job = Job.queued_by(slurm, "python", "-m", "verl_lite", "submit", "--doctor", "--cpus-per-task=1", *settings)
    assert job.exit_code() == 0, job.log()
    assert "11 pass, 0 fallback, 0 fail" in job.log()
    assert [seen_by(slurm, rank)["SLURMD_NODENAME"] for rank in (0, 1)] == ["node1", "node2"]
