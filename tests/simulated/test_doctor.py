"""`verl-lite doctor` on the simulated device."""

import json
import subprocess
import sys
from itertools import takewhile

import pytest

from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT
from verl_lite import load_config
from verl_lite.doctor.examination import Examination


@pytest.mark.slow
def test_every_check_passes(tmp_path):
    command = [sys.executable, "-m", "tests.simulated.launch", "verl_lite", "doctor", f"--out={tmp_path}/report.json"]
    subprocess.run([*command, "trainer.n_gpus_per_node=2", f"{MODEL}.external_lib=tests.simulated.plugin"], cwd=ROOT)
    results = json.loads((tmp_path / "report.json").read_text())["results"]
    assert [result["status"] for result in results] == ["pass"] * 20


@pytest.mark.simulated
def test_a_wrong_kernel_and_a_slow_rank_are_named(cards, tmp_path):
    settings = ["trainer.n_gpus_per_node=2", f"{MODEL}.external_lib=tests.simulated.planted"]
    settings += [f"{ACTOR}.use_torch_compile=false", f"{ROLLOUT}.enforce_eager=true"]
    results = Examination(load_config(settings), tmp_path).results()
    found = {one.check: one for one in takewhile(lambda one: one.check != "A killed rank", results)}
    results.close()
    wrong, slow = found.pop("The Triton kernel for log-probs"), found.pop("Speed of the ranks")
    assert wrong.status == "fallback" and wrong.found.startswith("On rank 0: it differs from the plain path")
    assert "trainer.use_triton=false" in wrong.cure
    assert slow.status == "fail" and "others' speed: rank 1, on " in slow.found and "nvidia-smi" in slow.cure
    assert {one.status for one in found.values()} == {"pass"} and "offload_policy" in found
