"""Checks of the ranks themselves: their collectives, their speed, and what happens when one is killed."""

import os
import signal
import socket
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from verl_lite.controller import RayWorkerGroup, WorkerDict, register
from verl_lite.controller.dispatch import gathered
from verl_lite.doctor.results import Result
from verl_lite.errors import WorkerError, name_ranks
from verl_lite.models.flops import product_rate
from verl_lite.utils.progress import report_progress

COLLECTIVES = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast")
# Large enough for the bandwidth to show.
MESSAGE_BYTES = {"cpu": 4 << 20, "cuda": 256 << 20}
REPEATS = 5
# A rank is slow below this share of the others' median. Healthy cards of one kind differ by far less.
SLOW = 0.5
NETWORK_CURE = (
    "Run again with NCCL_DEBUG=INFO to see which link is used. Set NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME, or rule "
    "a link out with NCCL_P2P_DISABLE=1 or NCCL_IB_DISABLE=1."
)


class Rank:
    """The role that runs these checks on each worker."""

    def __init__(self, device: str) -> None:
        self._device = torch.device(device)
        self._rank = WorkerDict.current().rank
        self._size = WorkerDict.current().world_size

    @register()
    def describe(self) -> dict[str, Any]:
        facts: dict[str, Any] = {"rank": self._rank, "host": socket.gethostname(), "device": "cpu"}
        if self._device.type == "cuda":
            card = torch.cuda.get_device_properties(self._device)
            facts["device"] = card.name
            facts["capability"] = f"{card.major}.{card.minor}"
            facts["total_gib"] = round(card.total_memory / 2**30, 1)
            facts["free_gib"] = round(torch.cuda.mem_get_info(self._device)[0] / 2**30, 1)
        return facts

    @register()
    def try_collective(self, name: str) -> tuple[bool, float]:
        """Whether every value arrived right, and the bus bandwidth in bytes a second, as nccl-tests defines it."""
        share = MESSAGE_BYTES[self._device.type] // 4 // self._size
        run, result, expected = getattr(self, f"_{name}")(share)
        run()
        is_right = bool((result.view(len(expected), -1) == expected[:, None]).all())
        through_each_link = {"all_reduce": 2, "broadcast": self._size / max(1, self._size - 1)}.get(name, 1)
        return is_right, through_each_link * 4 * share * (self._size - 1) / self._best_seconds(run)

    @register()
    def product_rate(self) -> float:
        """In FLOP/s."""
        dtype = torch.bfloat16 if self._device.type == "cuda" else torch.float32
        return product_rate(self._device, dtype, 4 * REPEATS)

    @register()
    def kill(self, rank: int) -> None:
        """The others wait for it in a collective, where a run without the watchdog would hang."""
        if rank == self._rank:
            os.kill(os.getpid(), signal.SIGKILL)
        total = torch.ones(1, device=self._device)
        dist.all_reduce(total)
        total.item()

    # Each of these returns the call, the tensor that it fills, and the value that each part of that must have.

    def _all_reduce(self, share: int) -> tuple[Callable[[], object], Tensor, Tensor]:
        values = self._filled(share * self._size)
        return lambda: dist.all_reduce(values), values, self._ranks().sum()[None]

    def _all_gather(self, share: int) -> tuple[Callable[[], object], Tensor, Tensor]:
        mine = self._filled(share)
        whole = self._filled(share * self._size)
        return lambda: dist.all_gather(list(whole.chunk(self._size)), mine), whole, self._ranks()

    def _reduce_scatter(self, share: int) -> tuple[Callable[[], object], Tensor, Tensor]:
        mine = self._filled(share)
        parts = list((self._filled(share) + self._ranks()[:, None]).unbind())
        expected = self._ranks().sum() + self._size * (self._rank + 1)
        return lambda: dist.reduce_scatter(mine, parts), mine, expected[None]

    def _all_to_all(self, share: int) -> tuple[Callable[[], object], Tensor, Tensor]:
        sent = self._filled(share) + self._size * self._ranks()[:, None]
        received = torch.zeros_like(sent)
        return lambda: dist.all_to_all_single(received, sent), received, self._ranks() + self._size * (self._rank + 1)

    def _broadcast(self, share: int) -> tuple[Callable[[], object], Tensor, Tensor]:
        values = self._filled(share * self._size)
        return lambda: dist.broadcast(values, 0), values, self._ranks()[:1]

    def _filled(self, count: int) -> Tensor:
        return torch.full((count,), self._rank + 1.0, device=self._device)

    def _ranks(self) -> Tensor:
        """What `_filled` holds on each rank."""
        return torch.arange(1.0, self._size + 1, device=self._device)

    def _best_seconds(self, run: Callable[[], object]) -> float:
        seconds = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            run()
            if self._device.type == "cuda":
                torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
            report_progress()
        return min(seconds)


def check_devices(devices: list[dict[str, Any]]) -> Result:
    kinds = ", ".join(sorted({one["device"] for one in devices}))
    found = f"{len(devices)} x {kinds}, on {len({one['host'] for one in devices})} host(s)"
    if busy := [one["rank"] for one in devices if one.get("free_gib", 1) < 0.8 * one.get("total_gib", 1)]:
        cure = "Find that process with nvidia-smi. The memory settings assume that a run has its GPUs to itself."
        return Result("Workers", "fail", f"{found}. Another process holds memory on {name_ranks(busy)}.", cure)
    return Result("Workers", "pass", found)


def check_collectives(workers: RayWorkerGroup) -> Iterator[Result]:
    for name in COLLECTIVES:
        by_rank = gathered(workers.role("rank", Rank).try_collective(name))
        bandwidth = min(bandwidth for _, bandwidth in by_rank)
        if wrong := [rank for rank, (is_right, _) in enumerate(by_rank) if not is_right]:
            yield Result(name, "fail", f"Wrong values on {name_ranks(wrong)}.", NETWORK_CURE)
        else:
            yield Result(name, "pass", f"{bandwidth / 1e9:.3g} GB/s" if len(by_rank) > 1 else "One rank, so no link")


def check_speed(workers: RayWorkerGroup) -> Iterator[Result]:
    """Every collective waits for the slowest rank, so one slow device slows them all."""
    role = workers.role("rank", Rank)
    rates = gathered(role.product_rate())
    if _slow_ranks(rates):  # Something else may have had the device for a moment.
        rates = list(map(max, rates, gathered(role.product_rate())))
    found = f"{min(rates) / 1e12:.3g} to {max(rates) / 1e12:.3g} TFLOP/s"
    slow = _slow_ranks(rates)
    if not slow:
        yield Result("Speed of the ranks", "pass", found)
        return
    hosts = sorted({worker["host"] for worker in workers.describe_workers() if worker["rank"] in slow})
    yield Result(
        "Speed of the ranks",
        "fail",
        f"{found}. Under half of the others' speed: {name_ranks(slow)}, on {', '.join(hosts)}.",
        "Look there for another process, or for throttling with nvidia-smi -q -d PERFORMANCE. Or leave that node out.",
    )


def _slow_ranks(rates: list[float]) -> list[int]:
    usual = statistics.median_high(rates)
    return [rank for rank, rate in enumerate(rates) if rate < SLOW * usual]


def check_killed_rank(workers: RayWorkerGroup) -> Iterator[Result]:
    """It ends the group."""
    victim = workers.world_size - 1
    start = time.monotonic()
    try:
        workers.role("rank", Rank).kill(victim)
    except WorkerError as error:
        if (error.failure.kind, error.failure.rank, error.failure.signal) != ("died", victim, "SIGKILL"):
            raise
    yield Result(
        "A killed rank", "pass", f"Rank {victim} and its signal were named in {time.monotonic() - start:.1f} s"
    )
