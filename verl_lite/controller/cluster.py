"""Joins the Ray cluster that the user has, or starts a private one that stays on this machine."""

import atexit
import logging
import os
import secrets
import signal
import site
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray._common.utils import get_system_memory
from ray._private import auto_init_hook, ray_constants, utils, worker

from verl_lite.controller import janitor
from verl_lite.errors import ClusterError
from verl_lite.utils.environ import environment

PRIVATE_RAY_ENV = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this binds every port to loopback on Linux too.
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    # Nothing reads these reports, and whenever Ray takes a core, all of a CPU worker's threads wait for it.
    "RAY_enable_metrics_collection": "0",
    "RAY_event_stats": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "500",
    "RAY_local_fs_monitor_interval_ms": "2000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "SPT_NOENV": "1",  # Or a process's title overwrites the environment by which the janitor knows it.
    # Other users of the machine can reach loopback. Ray would keep a token of its own in HOME, which we change.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
}
_connected_here = False
_janitor: "subprocess.Popen[bytes] | None" = None  # It runs for as long as a private Ray does.


def usable_cpus() -> int:
    """Slurm and taskset limit the affinity; containers set a quota, which Ray reads."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quota = int(utils.get_num_cpus(override_docker_cpu_warning=True))
    return max(1, min(allowed, quota))


def usable_memory() -> int:
    """The machine's memory in bytes, or a container's limit, which Ray reads."""
    return int(get_system_memory())


def joins_a_cluster() -> bool:
    """Whether workers will run on a Ray cluster that someone else started."""
    if ray.is_initialized():
        return _janitor is None
    return os.environ.get("RAY_ADDRESS", "local") not in ("", "local")


def connect(nodes: int = 1) -> None:
    """Join or start Ray, unless it is already up. Ray stays up until `disconnect` or the end of the process."""
    global _connected_here
    if ray.is_initialized():
        return
    _connected_here = True
    # Or a late call, after a shutdown, would start another Ray with none of our settings.
    auto_init_hook.enable_auto_connect = False
    _mute_rays_guesses()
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


@contextmanager
def left_as_found() -> Iterator[None]:
    """Disconnects afterwards, unless Ray was up before."""
    was_up = ray.is_initialized()
    try:
        yield
    finally:
        if not was_up:
            disconnect()


def disconnect() -> None:
    global _janitor, _connected_here
    ray.shutdown()
    _connected_here = False
    if _janitor is not None:
        _janitor.communicate(b"\n")
        _janitor = None


def forget_lost_ray() -> None:
    """After a `node_lost`, so that `connect` starts afresh. Ray ends a process that stays with a dead head.

    A Ray that the caller had started before is the caller's to end.
    """
    if _connected_here:
        disconnect()


def gpus_per_node() -> int:
    """The GPU count of the cluster's smallest node that has any."""
    counts = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
    return min(filter(None, counts), default=0)


def private_worker_env() -> dict[str, str]:
    """Workers of a private Ray get the driver's home and import path, and keep their collectives on loopback."""
    if _janitor is None:
        return {}
    loopback = "lo" if Path("/sys/class/net/lo").exists() else "lo0"
    return {
        "HOME": str(Path.home()),
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
        "VLLM_HOST_IP": "127.0.0.1",
    }


@cache
def _mute_rays_guesses() -> None:
    """When a worker dies, Ray prints a list of possible causes. The watchdog's report has the real one."""
    show = getattr(worker, "print_to_stdstream", None)

    def show_the_rest(message: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        is_a_guess = message.get("pid") == "raylet" and "A worker died" in str(message.get("lines"))
        if show and not is_a_guess:
            show(message, *args, **kwargs)

    worker.print_to_stdstream = show_the_rest


def _start_private_ray() -> None:
    global _janitor
    # Ray's head asks cloud metadata addresses where it runs unless this file is in its HOME.
    home = tempfile.mkdtemp(prefix="verl_lite-ray-")
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    command = [sys.executable, "-I", "-S", janitor.__file__, home]
    _janitor = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True)
    atexit.register(disconnect)
    ray_constants.ENABLE_RAY_CLUSTER = False  # Ray read its variable when it was imported.
    own = {"HOME": home, janitor.MARK: home, "PYTHONUSERBASE": site.getuserbase()}
    with environment(PRIVATE_RAY_ENV | own), _deaf_to_slurms_sigterm():
        ray._raylet.Config.initialize("")  # Ray 2.52 has read RAY_AUTH_MODE at its import, and this reads it again.
        ray.init(address="local", num_cpus=usable_cpus(), include_dashboard=False, logging_level=logging.ERROR)


@contextmanager
def _deaf_to_slurms_sigterm() -> Iterator[None]:
    """Slurm signals every process of a job, and the driver needs Ray to save. Ray's processes inherit this mask."""
    blocked = [signal.SIGTERM] if "SLURM_JOB_ID" in os.environ else []
    before = signal.pthread_sigmask(signal.SIG_BLOCK, blocked)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
