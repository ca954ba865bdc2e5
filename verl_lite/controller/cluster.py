"""Joins the Ray cluster that the user has, or starts a private one that stays on this machine."""

import atexit
import logging
import os
import secrets
import shutil
import signal
import site
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import ray
from ray._private import ray_constants, utils

from verl_lite.errors import ClusterError

PRIVATE_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this binds every port to loopback on Linux too.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Other users of the machine can reach loopback. Ray would keep a token of its own in HOME, which we change.
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
}
_private_home: str | None = None


def usable_cpus() -> int:
    """Slurm and taskset limit the affinity; containers set a quota, which Ray reads."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(allowed, int(utils.get_num_cpus(override_docker_cpu_warning=True))))


def joins_a_cluster() -> bool:
    """Whether workers will run on a Ray cluster that someone else started."""
    if ray.is_initialized():
        return _private_home is None
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def connect(nodes: int = 1) -> None:
    """Do nothing where Ray is already up. It stays up until `disconnect` or the end of the process."""
    if ray.is_initialized():
        return
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if joins_a_cluster() or nodes > 1:
            ray.init(os.environ.get("RAY_ADDRESS") or "auto", logging_level=logging.ERROR)
        else:
            _start_private_ray()
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        address = os.environ.get("RAY_ADDRESS", "not set")
        raise ClusterError(f"Cannot reach Ray with {nodes} node(s) (RAY_ADDRESS: {address}): {error}") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_sigterm)  # Ray replaces the handler with one that exits.


def disconnect() -> None:
    global _private_home
    ray.shutdown()
    if _private_home is not None:
        shutil.rmtree(_private_home, ignore_errors=True)
        _private_home = None


def gpus_per_node() -> int:
    """The GPU count of the cluster's smallest node that has any."""
    counts = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    return min(filter(None, counts), default=0)


def private_worker_env() -> dict[str, str]:
    """Workers of a private Ray get the driver's present environment, and keep their collectives on loopback."""
    if _private_home is None:
        return {}
    loopback = "lo" if Path("/sys/class/net/lo").exists() else "lo0"
    inherited = {name: value for name, value in os.environ.items() if name.startswith(("HF_", "VLLM_", "TORCH"))}
    return inherited | {
        "HOME": str(Path.home()),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "VLLM_HOST_IP": "127.0.0.1",
    }


def _start_private_ray() -> None:
    global _private_home
    # Ray's head asks cloud metadata addresses where it runs unless this file is in its HOME.
    _private_home = tempfile.mkdtemp(prefix="verl_lite-ray-")
    Path(_private_home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    atexit.register(disconnect)
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read its variable when it was imported.
    with _environment(PRIVATE_RAY_ENV | {"HOME": _private_home, "PYTHONUSERBASE": site.getuserbase()}):
        ray.init(address="local", num_cpus=usable_cpus(), include_dashboard=False, logging_level=logging.ERROR)


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value
