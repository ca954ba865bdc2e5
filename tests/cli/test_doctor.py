"""`verl-lite doctor` on a CPU. tests/simulated and tests/gpu run it on devices."""

import json
import os
import subprocess
import sys

import pytest

from tests.runs import MODEL, ROOT
from verl_lite.cli.main import main

KEYS = {"NCCL_API_KEY": "k3y-0f-the-netw0rk", "HF_TOKEN": "hf_" + "a1" * 17, "MY_PASSWORD": "hunter2-and-m0re"}
# One collective raises with a secret in its message, and takes the workers along.
BROKEN = """
import os, torch.distributed as dist

def refuse(*args, **kwargs):
    raise RuntimeError(f"no all-to-all with {os.environ['HF_TOKEN']} or {os.environ['MY_PASSWORD']}")

dist.all_to_all_single = refuse
"""


def doctor(folder, *overrides, **env):
    command = [sys.executable, "-m", "verl_lite", "doctor", *overrides]
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{folder.parent}"} | env
    folder.mkdir()
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    (report,) = folder.iterdir()
    return done, report.read_text()


@pytest.mark.long
def test_a_check_that_fails_is_named_the_others_still_run_and_no_secret_is_shown(tmp_path):
    (tmp_path / "broken.py").write_text(BROKEN)
    variable = f"+ray_kwargs.ray_init.runtime_env.env_vars.MY_PASSWORD={KEYS['MY_PASSWORD']}"
    exported = {name: KEYS[name] for name in ("NCCL_API_KEY", "HF_TOKEN")}
    done, report = doctor(tmp_path / "here", f"{MODEL}.external_lib=broken", variable, NCCL_DEBUG="WARN", **exported)
    statuses = {result["check"]: result["status"] for result in json.loads(report)["results"]}
    assert done.returncode == 3 and statuses.pop("Collectives") == "fail"
    assert set(statuses.values()) == {"pass"} and list(statuses)[-2:] == [
        "A killed rank",
        "Training with the hf rollout",
    ]
    assert "no all-to-all with *** or ***" in done.stdout and "NCCL_SOCKET_IFNAME" in done.stdout
    assert json.loads(report)["variables"]["NCCL_DEBUG"] == "WARN" and "Traceback" in report
    assert not [secret for secret in KEYS.values() if secret in report + done.stdout + done.stderr]


def test_it_overwrites_no_file(tmp_path, capsys):
    (tmp_path / "notes.json").write_text("mine")
    assert main(["doctor", "--out", str(tmp_path / "notes.json"), "trainer.nnodes=3", "trainer.n_gpus_per_node=7"]) == 2
    assert "File exists" in capsys.readouterr().err and (tmp_path / "notes.json").read_text() == "mine"
