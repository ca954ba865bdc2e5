"""Looks at one node's workers from outside them."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import psutil
import ray

from verl_lite.config.schema import WatchdogConfig
from verl_lite.controller.placement import Node
from verl_lite.controller.watchdog import keeper
from verl_lite.controller.watchdog.board import DUMP_STACK, read_board, read_stack
from verl_lite.controller.watchdog.observations import Exit, NodeMemory, Process
from verl_lite.errors import ClusterError

STACK_WAIT_S = 0.5
SHARED_FOLDER_WAIT_S = 5
# The container's own count comes first, since /proc/vmstat counts the whole host's.
OOM_COUNTERS = ("/sys/fs/cgroup/memory.events", "/proc/vmstat")


class NodeProbe:
    def __init__(self, ranks: range) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="verl_lite-watch-"))
        self._seen = dict.fromkeys(ranks, Process())
        self._handles: dict[int, psutil.Process] = {}
        self._oom_kills_before = _oom_kills()

    def identify(self) -> tuple[str, str]:
        return socket.gethostname(), str(self._folder)

    def launcher(self, rank: int) -> str:
        """The command that Ray runs in place of `python` for this rank."""
        return shlex.join([sys.executable, "-I", "-S", keeper.__file__, str(self._folder), str(rank)])

    def sees(self, path: str) -> bool:
        deadline = time.monotonic() + SHARED_FOLDER_WAIT_S  # A network file system shows a new file late.
        while not os.path.exists(path) and time.monotonic() < deadline:
            time.sleep(0.2)
        return os.path.exists(path)

    def pids(self) -> dict[int, int | None]:
        return {rank: self._pid(rank) for rank in self._seen}

    def observe(self) -> tuple[dict[int, Process], NodeMemory]:
        self._seen = {rank: self._observe(rank, before) for rank, before in self._seen.items()}
        if not any(process.exit for process in self._seen.values()):
            return self._seen, NodeMemory()
        memory = psutil.virtual_memory()
        shm_free = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else None
        return self._seen, NodeMemory(memory.available, memory.total, shm_free, _oom_kills() - self._oom_kills_before)

    def stacks(self) -> dict[int, str]:
        paths = {}
        for rank in self._seen:
            if (self._folder / f"{rank}.board").exists():  # Until then the signal would kill it.
                path = self._folder / f"{rank}.stack"
                os.truncate(path, 0)
                if self._signal(rank, DUMP_STACK) and self._signal(rank, signal.SIGCONT):
                    paths[rank] = path
        deadline = time.monotonic() + STACK_WAIT_S
        while time.monotonic() < deadline and not all(path.stat().st_size for path in paths.values()):
            time.sleep(0.01)
        time.sleep(0.03)  # A dump is written a piece at a time.
        return {rank: read_stack(path) or "  (no answer)" for rank, path in paths.items()}

    def kill_workers(self) -> None:
        for rank in self._seen:
            self._signal(rank, signal.SIGKILL)

    def close(self) -> None:
        self.kill_workers()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _observe(self, rank: int, before: Process) -> Process:
        progress, log = read_board(self._folder, rank)
        now = replace(before, pid=self._pid(rank), progress=progress, collectives=log or before.collectives)
        with contextlib.suppress(FileNotFoundError):
            when, status, orphaned = (self._folder / f"{rank}.exit").read_text().split()
            stack = read_stack(self._folder / f"{rank}.crash")
            return replace(now, stopped=False, exit=Exit(float(when), int(status), orphaned == "1", stack))
        with contextlib.suppress(psutil.Error, KeyError):
            handle = self._handles[rank]
            resident = handle.memory_info().rss or before.resident_bytes
            return replace(now, stopped=handle.status() == psutil.STATUS_STOPPED, resident_bytes=resident)
        return now

    def _pid(self, rank: int) -> int | None:
        if rank in self._handles:
            return self._handles[rank].pid
        pid = None
        with contextlib.suppress(FileNotFoundError, psutil.Error):
            pid = int((self._folder / f"{rank}.pid").read_text())
            if not (self._folder / f"{rank}.exit").exists():
                self._handles[rank] = psutil.Process(pid)
        return pid

    def _signal(self, rank: int, number: int) -> bool:
        """psutil makes sure that the pid still belongs to our worker."""
        self._pid(rank)
        try:
            self._handles[rank].send_signal(number)
        except (psutil.Error, KeyError):
            return False
        return True


def _oom_kills() -> int:
    for path in OOM_COUNTERS:
        with contextlib.suppress(OSError, KeyError):
            counters = dict(line.split() for line in Path(path).read_text().splitlines())
            return int(counters["oom_kill"])
    return 0


class ProbeHandle:
    """A probe in the driver's own process for the driver's node, and in a Ray actor for any other."""

    def __init__(self, node: Node, config: WatchdogConfig) -> None:
        self.ranks = node.ranks
        self.label = node.address  # `ask` names the node by this until the probe has told its host name.
        self._timeout_s = config.cluster_timeout_s
        self._local = node.is_local
        if self._local:
            self._probe: Any = NodeProbe(node.ranks)
        else:
            options = {"num_cpus": 0, "scheduling_strategy": node.strategy, "max_concurrency": 2}
            self._probe = ray.remote(NodeProbe).options(**options).remote(node.ranks)
        self.host, self.folder = self.ask(NodeProbe.identify)
        self.label = f"{self.host} ({node.address})"

    def tell(self, method: Callable[..., Any], *args: Any) -> "Future[Any]":
        if not self._local:
            return getattr(self._probe, method.__name__).remote(*args).future()
        answer: Future[Any] = Future()
        answer.set_result(method(self._probe, *args))
        return answer

    def ask(self, method: Callable[..., Any], *args: Any) -> Any:
        try:
            return self.tell(method, *args).result(self._timeout_s)
        except (TimeoutError, ray.exceptions.RayError) as error:
            raise ClusterError(f"Node {self.label} does not answer. Is verl_lite installed there? {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(TimeoutError, ray.exceptions.RayError):  # The node may be lost.
            self.tell(NodeProbe.close).result(0.5)
        if not self._local:
            ray.kill(self._probe)
