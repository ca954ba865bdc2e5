"""The metrics of one step, as its phases add to them."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec

from verl_lite.batch import Batch

Arguments = ParamSpec("Arguments")


class StepMetrics(dict[str, float]):
    """A step's metrics by name. A phase that runs several times adds up its time."""

    def add(self, name: str, amount: float) -> None:
        self[name] = self.get(name, 0) + amount

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(f"timing_s/{phase}", time.perf_counter() - start)

    def measure(
        self, phase: str, method: Callable[Arguments, Batch], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Batch:
        """Call the workers, and note the time, the part of it that they spent at work, and their peak memory."""
        with self.timed(phase):
            result = method(*args, **kwargs)
        self.add("perf/worker_seconds", result.meta["seconds"])
        name = f"perf/peak_memory_gb/{phase}"
        self[name] = max(self.get(name, 0.0), result.meta["peak_memory_gb"])
        return result

    def average(self, section: str, updates: list[dict[str, float]], **constants: float) -> None:
        means = {name: sum(update[name] for update in updates) / len(updates) for name in updates[0]}
        self.update({f"{section}/{name}": value for name, value in (means | constants).items()})
