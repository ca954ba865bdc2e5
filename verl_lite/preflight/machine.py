"""This machine's memory: its GPUs', its own, and its shared memory."""

import os
import shutil
from pathlib import Path

import torch

from verl_lite.config.schema import Config
from verl_lite.controller.cluster import usable_memory
from verl_lite.errors import ClusterError

SHARED_MEMORY = Path("/dev/shm")
SHARED_MEMORY_MIB_A_WORKER = 128


def device_bytes(config: Config) -> int | None:
    """The memory of one worker's device. It is None where the workers get GPUs that the driver cannot see."""
    if config.trainer.device == "cpu":
        return host_bytes() // config.most_workers_on_a_node
    return smallest_gpu_bytes()


def smallest_gpu_bytes() -> int | None:
    sizes = (torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))
    return min(sizes, default=None)


def host_bytes() -> int:
    """A Slurm job has only what it asked for, where 0 asks for all."""
    asked = int(os.environ.get("SLURM_MEM_PER_NODE") or 0) << 20
    return min(usable_memory(), asked) if asked else usable_memory()


def check_shared_memory(config: Config, folder: Path = SHARED_MEMORY) -> None:
    needed = SHARED_MEMORY_MIB_A_WORKER * config.most_workers_on_a_node
    if not folder.is_dir():
        return
    free = shutil.disk_usage(folder).free >> 20
    if free < needed:
        raise ClusterError(
            f"{folder} has {free} MiB free, and Ray and the collectives need at least {needed} MiB. Workers would "
            "die of SIGBUS. Docker gives 64 MB by default: start the container with --shm-size=10g."
        )
