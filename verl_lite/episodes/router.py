"""Carries the episodes' requests to the rollout's engines, and their completions back."""

import asyncio
import itertools
import threading
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from verl_lite.batch import Batch, Context
from verl_lite.batch.partition import balance
from verl_lite.controller.dispatch import gathered, scattered
from verl_lite.rollout.interface import Completion, Request, Sampling
from verl_lite.workers.rollout import EngineOrders, Rollout, completions_in

Answer = asyncio.Future[tuple[Completion, str]]


@dataclass
class Usage:
    """The engines' work since `start`: the slowest one's time in each call, and the mean of all."""

    start: float = field(default_factory=time.perf_counter)
    longest_seconds: float = 0.0
    mean_seconds: float = 0.0
    peak_memory_gb: float = 0.0
    unknown_tokens: int = 0
    counters: Counter[str] = field(default_factory=Counter)

    def add(self, results: list[list[Batch]]) -> None:
        """`results` are each engine's, from one round of calls."""
        seconds = [sum(result.meta["seconds"] for result in of_engine) for of_engine in results]
        self.longest_seconds += max(seconds)
        self.mean_seconds += sum(seconds) / len(seconds)
        for result in itertools.chain(*results):
            self.peak_memory_gb = max(self.peak_memory_gb, result.meta["peak_memory_gb"])
            self.unknown_tokens += result.meta["unknown_tokens"]
            self.counters.update(result.meta["counters"])


@dataclass
class Affinity:
    """The engine that holds an episode's earlier turns in its KV cache."""

    engine_rank: int | None = None


@dataclass
class _OpenRequest:
    request: Request
    answer: Answer
    affinity: Affinity | None
    engine_rank: int | None = None  # None until the request has been sent.


class RequestRouter:
    """Episodes await `generate` on their own thread. The thread that drives the rollout calls `advance`.

    Requests that are made while `lock` is held reach the engines together.
    """

    def __init__(self, engines: int) -> None:
        self.lock = threading.Lock()
        self.usage = Usage()
        self.engines = engines
        self._ids = itertools.count()
        self._open: dict[int, _OpenRequest] = {}

    @property
    def has_requests(self) -> bool:
        return bool(self._open)

    def generate(self, context: Context, sampling: Sampling, seed: int, affinity: Affinity | None = None) -> Answer:
        """Cancelling the answer aborts the request. A request with an `affinity` may be extended by a later one."""
        request = Request(next(self._ids), context, sampling, seed, keep_cache=affinity is not None)
        answer: Answer = asyncio.get_running_loop().create_future()
        self._open[request.id] = _OpenRequest(request, answer, affinity)
        return answer

    def advance(self, rollout: Rollout, seconds: float) -> None:
        """Let the engines decode for about this long, or until they have nothing left."""
        orders = self.orders(range(self.engines))
        results = gathered(rollout.generate(scattered(list(orders.values())), seconds))
        self.usage.add([[result] for result in results])
        self.deliver(results)

    def is_at_work(self, engine_rank: int) -> bool:
        return any(entry.engine_rank == engine_rank for entry in self._open.copy().values())

    def deliver(self, results: list[Batch]) -> None:
        ended = []
        for result in results:
            for completion, text in completions_in(result):
                entry = self._open.pop(completion.id)
                if entry.affinity:
                    entry.affinity.engine_rank = entry.engine_rank
                if not entry.answer.cancelled():
                    ended.append((entry.answer, (completion, text)))
        if ended:
            # One wake-up serves them all, or the two threads would trade the GIL for each.
            loop = ended[0][0].get_loop()
            loop.call_soon_threadsafe(_deliver, ended)

    def resend_all(self) -> None:
        """The engines were lost, so every open request goes to their successors from its beginning."""
        for entry in self._open.copy().values():
            entry.engine_rank = None

    def take_usage(self) -> Usage:
        usage = self.usage
        self.usage = Usage()
        return usage

    def orders(self, free: Sequence[int]) -> dict[int, EngineOrders]:
        """What each of these engines has to add and to abort. Whatever concerns a busy one waits."""
        orders = {engine_rank: EngineOrders(added=[], aborted=[]) for engine_rank in free}
        with self.lock:
            entries = list(self._open.copy().values())
        backlog = Counter[int]()
        unplaced = []
        for entry in entries:
            wanted = entry.engine_rank
            if wanted is None and entry.affinity:
                wanted = entry.affinity.engine_rank
            if wanted is not None and wanted not in orders:
                continue
            if entry.answer.cancelled():
                del self._open[entry.request.id]
                if entry.engine_rank is not None:
                    orders[entry.engine_rank].aborted.append(entry.request.id)
            elif wanted is None:
                unplaced.append(entry)
            else:
                backlog[wanted] += 1
                if entry.engine_rank is None:
                    entry.engine_rank = wanted
                    orders[wanted].added.append(entry.request)

        for engine_rank, places in zip(free, _balance(unplaced, [backlog[one] for one in free]), strict=True):
            for place in places:
                unplaced[place].engine_rank = engine_rank
                orders[engine_rank].added.append(unplaced[place].request)
        return orders


def _balance(entries: list[_OpenRequest], backlogs: list[int]) -> list[list[int]]:
    """Requests with the same context stay together where they can, so that an engine prefills it once."""
    numbers: dict[bytes, int] = {}
    prefixes = [numbers.setdefault(entry.request.prompt.key(), len(numbers)) for entry in entries]
    return balance(Batch({"prefix": np.array(prefixes)}), len(backlogs), backlogs)


def _deliver(ended: list[tuple[Answer, tuple[Completion, str]]]) -> None:
    for answer, result in ended:
        if not answer.cancelled():
            answer.set_result(result)
