"""The file that a user attaches to a bug report. It holds no secret."""

import json
import os
import platform
from contextlib import suppress
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from verl_lite.config.keys import value_in
from verl_lite.config.schema import Config
from verl_lite.config.secrets import masked, shareable
from verl_lite.doctor.results import Result
from verl_lite.doctor.task import TAKEN
from verl_lite.utils.redaction import redact_values

PACKAGES = ("verl-lite", "torch", "triton", "transformers", "ray", "vllm", "flash-attn", "peft", "numpy")
# Only variables that steer the devices and the network are listed, and even those are masked.
VARIABLES = ("NCCL_", "GLOO_", "CUDA_", "PYTORCH_", "TORCH", "TRITON_", "VLLM_", "OMP_", "SLURM_JOB_NUM_NODES")
NVIDIA_DRIVER = Path("/proc/driver/nvidia/version")


def bug_report(config: Config, devices: list[dict[str, Any]], results: list[Result], log: list[str]) -> str:
    settings = shareable(config)
    report = {
        "results": [asdict(result) for result in results],
        "devices": devices,
        "versions": _versions(),
        "settings": {key: value_in(settings, key) for key in TAKEN},
        "variables": masked({name: value for name, value in os.environ.items() if name.startswith(VARIABLES)}),
        "log": log,
    }
    return json.dumps(redact_values(report), indent=1) + "\n"


def _versions() -> dict[str, str | None]:
    versions = {"platform": platform.platform(), "python": platform.python_version(), "cuda": torch.version.cuda}
    with suppress(OSError):
        versions["driver"] = NVIDIA_DRIVER.read_text().partition("\n")[0]
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions
