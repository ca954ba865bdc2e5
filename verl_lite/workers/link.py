"""A broadcast from one trainer rank to every rollout rank, outside the process groups of both.

Each side says through a store that it has arrived, and only then do they broadcast. A side that waits for the other
reports progress, so the watchdog blames the absent one. A broadcast reports none, so a bad network is a stall.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from verl_lite.controller import network
from verl_lite.controller.cluster import environment
from verl_lite.controller.worker_dict import COLLECTIVE_TIMEOUT
from verl_lite.devices.collectives import largest_over_ranks
from verl_lite.utils.progress import report_progress

Address = tuple[str, int]
SILENT_STORE_LIMIT_S = 60
SHORTEST_PAUSE_S = 1e-4
LONGEST_PAUSE_S = 0.01

# Freeing a link would wait for its unfinished broadcast.
_aborted: list["Link"] = []


def open_store(host: str) -> tuple[dist.Store, Address]:
    """The rollout's first rank keeps it. When that group is killed, the trainer's next request fails at once."""
    listener = network.listen_on(host)
    address = host, listener.getsockname()[1]
    options: dict[str, Any] = {"timeout": COLLECTIVE_TIMEOUT, "wait_for_workers": False}
    return dist.TCPStore(*address, is_master=True, master_listen_fd=listener.detach(), **options), address


class Link:
    """Member 0 sends, and the rollout's rank r is member r + 1. Once the rollout is gone, it raises `RuntimeError`."""

    def __init__(self, address: Address, member: int, members: int, device: torch.device) -> None:
        self._store = dist.TCPStore(*address)
        self._member = member
        self._meetings = 0
        self._asker = ThreadPoolExecutor(1, "weight-link")
        self._meet()
        self._group = _process_group(dist.PrefixStore("group", self._store), member, members, device)

    def broadcast(self, bucket: torch.Tensor) -> None:
        if bucket.is_cuda:  # A device that still waits for its own group has not arrived.
            torch.cuda.current_stream().synchronize()
        self._meet()
        work = self._group.broadcast([bucket])
        # NCCL would wait for a dead peer for ever, and the store shows that it is dead.
        _wait_until(work.is_completed, meanwhile=lambda: self._count("trainer"))
        work.wait()
        report_progress()

    def abort(self) -> None:
        self._group.abort()
        _aborted.append(self)

    def _meet(self) -> None:
        ours = "rollout" if self._member else "trainer"
        theirs = "trainer" if self._member else "rollout"
        self._meetings += 1
        if self._member:
            largest_over_ranks(0)  # This barrier lets the rollout's own watchdog name a rank that is absent.
        if self._member <= 1:
            self._count(ours, add=1)
        _wait_until(lambda: self._count(theirs) >= self._meetings, meanwhile=report_progress)

    def _count(self, key: str, add: int = 0) -> int:
        """A node that loses power closes no connection, and the store would then wait for its answer for ever."""
        try:
            return self._asker.submit(self._store.add, key, add).result(SILENT_STORE_LIMIT_S)
        except TimeoutError:
            raise RuntimeError(f"The rollout's first rank has not answered for {SILENT_STORE_LIMIT_S} s") from None


def _process_group(store: dist.Store, member: int, members: int, device: torch.device) -> Any:
    if device.type == "cpu":
        return dist.ProcessGroupGloo(store, member, members, COLLECTIVE_TIMEOUT)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = COLLECTIVE_TIMEOUT
    # By default, torch ends the process when a peer is lost. With 2, it only gives up this group.
    with environment({"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}):
        return dist.ProcessGroupNCCL(store, member, members, options)


def _wait_until(condition: Callable[[], bool], meanwhile: Callable[[], object]) -> None:
    pause = SHORTEST_PAUSE_S
    while not condition():
        meanwhile()
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_PAUSE_S)
