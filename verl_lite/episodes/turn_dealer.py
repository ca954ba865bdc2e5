"""Keeps the other engines at work on their episodes' next turns while one of them is late."""

import time
from typing import Any

from verl_lite.batch import Batch
from verl_lite.episodes.router import RequestRouter

# An engine is late when its call has taken this many times as long as it was given, as one long prefill makes it.
LATE = 1.5


class TurnDealer:
    """One round of calls to the engines, for `RayWorkerGroup.deal`. Each call decodes for `seconds`.

    The others' answers would keep the watchdog from seeing that the late engine hangs. So they get no more work once
    the round has lasted `longest_s`.
    """

    def __init__(self, router: RequestRouter, seconds: float, longest_s: float) -> None:
        self._router = router
        self._seconds = seconds
        self._deadline = time.monotonic() + longest_s
        self._busy_since: dict[int, float] = {}
        self.results: list[list[Batch]] = [[] for _ in range(router.engines)]

    def first_shares(self) -> dict[int, tuple[Any, ...]]:
        orders = self._router.orders(range(self._router.engines))
        self._busy_since = dict.fromkeys(orders, time.monotonic())
        return {engine_rank: (one, self._seconds) for engine_rank, one in orders.items()}

    def more_shares(self) -> dict[int, tuple[Any, ...]]:
        now = time.monotonic()
        free = [engine_rank for engine_rank in range(self._router.engines) if engine_rank not in self._busy_since]
        one_is_late = any(now - start > LATE * self._seconds for start in self._busy_since.values())
        if not (free and one_is_late) or now > self._deadline:
            return {}
        shares = {}
        for engine_rank, orders in self._router.orders(free).items():
            if orders.aborted or self._router.is_at_work(engine_rank):
                self._busy_since[engine_rank] = now
                shares[engine_rank] = (orders, self._seconds)
        return shares

    def collect(self, index: int, result: Batch) -> None:
        del self._busy_since[index]
        self.results[index].append(result)
        self._router.deliver([result])
