"""Every kernel builds for an A100, an L40S and an H100, with the installed Triton or the oldest that we support."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import ROOT
from tests.simulated.cards import SHARED_KIB

pytestmark = pytest.mark.kernels
# `make test-kernels` installs it. It comes with torch 2.11.
OLDEST = Path(sys.prefix, "triton-3.6")


@pytest.mark.parametrize(("architecture", "oldest"), [(80, False), (89, True), (90, False), (90, True)])
def test_every_kernel_builds(architecture, oldest):
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(OLDEST) if oldest else ""}
    command = [sys.executable, "-m", "tests.kernels.build", str(architecture)]
    builds = list(map(json.loads, subprocess.check_output(command, env=env, cwd=ROOT).splitlines()))
    launched = {
        f"verl_lite.triton_kernels.{file.stem}.{name}"
        for file in (ROOT / "verl_lite" / "triton_kernels").glob("*.py")
        for name in re.findall(r"^ +(_\w+)\[", file.read_text(), re.MULTILINE)
    }
    assert {build["kernel"] for build in builds} == launched and len(launched) == 7
    for build in builds:
        assert build["triton"].startswith("3.6") == oldest
        assert build["cubin_bytes"] and build["shared_bytes"] <= SHARED_KIB[architecture] << 10, build
        if architecture == 90 and build["size"] == 256 and "packed" in build["kernel"]:
            assert build["wgmma"], build  # Hopper's fastest product needs blocks of 64.
        # The pool's address comes from memory, and a lost hint at its alignment would only show as a slow kernel.
        assert build["wide_copies"] or not build["kernel"].endswith("_attend"), build
