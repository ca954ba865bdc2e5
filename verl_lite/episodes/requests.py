"""Carries the episodes' requests to the rollout's engines, and their completions back."""

import asyncio
import itertools
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np

from verl_lite.batch import Batch
from verl_lite.batch.partition import balance
from verl_lite.controller.dispatch import gathered, scattered
from verl_lite.rollout.interface import Completion, Request, Sampling
from verl_lite.workers.rollout import Orders, Rollout

Answer = asyncio.Future[tuple[Completion, str]]


@dataclass
class Usage:
    """The engines' work since `start`: the slowest one's time in each call, and the mean of all."""

    start: float = field(default_factory=time.perf_counter)
    longest_seconds: float = 0.0
    mean_seconds: float = 0.0
    peak_memory_gb: float = 0.0


@dataclass
class Home:
    """The engine that holds an episode's earlier turns in its cache."""

    engine: int | None = None


class Requests:
    """Episodes await `generate` on their own thread. Whoever owns the rollout at the moment calls `advance`.

    Requests that are made while `lock` is held reach the engines together.
    """

    def __init__(self, engines: int) -> None:
        self.lock, self.usage = threading.Lock(), Usage()
        self._engines, self._ids = engines, itertools.count()
        self._open: dict[int, tuple[Request, Answer]] = {}
        self._engine_of: dict[int, int] = {}
        self._home_of: dict[int, Home] = {}

    @property
    def unfinished(self) -> bool:
        return bool(self._open)

    async def generate(
        self, tokens: np.ndarray, sampling: Sampling, seed: int, home: Home | None = None
    ) -> tuple[Completion, str]:
        """Cancelling this aborts the request. One that has a `home` may be extended by a later one."""
        request = Request(next(self._ids), tokens, sampling, seed, keep_cache=home is not None)
        answer: Answer = asyncio.get_running_loop().create_future()
        if home:
            self._home_of[request.id] = home
        self._open[request.id] = request, answer
        return await answer

    def advance(self, rollout: Rollout, seconds: float) -> None:
        """Let the engines decode for about this long, or until they have nothing left."""
        results = gathered(rollout.generate(scattered(self._orders()), seconds))
        busy, usage = [result.meta["seconds"] for result in results], self.usage
        usage.longest_seconds += max(busy)
        usage.mean_seconds += sum(busy) / len(busy)
        usage.peak_memory_gb = max(usage.peak_memory_gb, *(result.meta["peak_memory_gb"] for result in results))
        ended: dict[Answer, tuple[Completion, str]] = {}
        for result in results:
            names = ("response_ids", "log_probs", "versions", "finish_reason", "output")
            for id, *fields, text in zip(result["request"].tolist(), *(result[name] for name in names), strict=True):
                engine = self._engine_of.pop(id)
                if home := self._home_of.pop(id, None):
                    home.engine = engine
                if not (answer := self._open.pop(id)[1]).cancelled():
                    ended[answer] = Completion(id, *fields), text
        if ended:  # One wake-up serves them all, or the two threads would trade the GIL for each.
            next(iter(ended)).get_loop().call_soon_threadsafe(_deliver, ended)

    def start_again(self) -> None:
        """The engines were lost, so every open request goes to their successors from its beginning."""
        self._engine_of.clear()

    def take_usage(self) -> Usage:
        usage, self.usage = self.usage, Usage()
        return usage

    def _orders(self) -> list[Orders]:
        orders, new = [Orders([], []) for _ in range(self._engines)], []
        with self.lock:
            still_open = self._open.copy()
        for id, (request, answer) in still_open.items():
            if answer.cancelled():
                del self._open[id]
                self._home_of.pop(id, None)
                with suppress(KeyError):
                    orders[self._engine_of.pop(id)].aborted.append(id)
            elif id in self._engine_of:
                continue
            elif (home := self._home_of.get(id)) and home.engine is not None:
                orders[home.engine].added.append(request)
                self._engine_of[id] = home.engine
            else:
                new.append(request)
        backlog, prefixes = Counter(self._engine_of.values()), dict[bytes, int]()
        shared = Batch({"prefix": np.array([prefixes.setdefault(one.prompt.tobytes(), len(prefixes)) for one in new])})
        for engine, rows in enumerate(balance(shared, self._engines, [backlog[one] for one in range(self._engines)])):
            orders[engine].added.extend(new[row] for row in rows)
            self._engine_of |= {new[row].id: engine for row in rows}
        return orders


def _deliver(ended: dict[Answer, tuple[Completion, str]]) -> None:
    for answer, result in ended.items():
        if not answer.cancelled():
            answer.set_result(result)
