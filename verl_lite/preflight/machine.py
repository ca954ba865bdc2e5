"""Checks this machine's shared memory."""

import shutil
from pathlib import Path

from verl_lite.config.schema import Config
from verl_lite.errors import ClusterError

SHARED_MEMORY = Path("/dev/shm")
SHARED_MEMORY_MIB_A_WORKER = 128


def check_shared_memory(config: Config, folder: Path = SHARED_MEMORY) -> None:
    needed = SHARED_MEMORY_MIB_A_WORKER * config.most_workers_on_a_node
    if folder.is_dir() and (free := shutil.disk_usage(folder).free >> 20) < needed:
        raise ClusterError(
            f"{folder} has {free} MiB free, and Ray and the collectives need at least {needed} MiB. Workers would "
            "die of SIGBUS. Docker gives 64 MB by default: start the container with --shm-size=10g."
        )
