"""Every kernel builds for an A100 and an H100, with the installed Triton and with the oldest that we support."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runs import ROOT

pytestmark = pytest.mark.kernels
# `make test-kernels` installs it. It comes with torch 2.11.
OLDEST = Path(sys.prefix, "triton-3.6")
SMALLEST_SHARED_MEMORY = 99 << 10


@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("oldest", [False, True])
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
        assert build["cubin_bytes"] and build["shared_bytes"] <= SMALLEST_SHARED_MEMORY, build
        # The pool's address comes from memory, and a lost hint at its alignment would only show as a slow kernel.
        assert build["wide_copies"] or not build["kernel"].endswith("_attend"), build
