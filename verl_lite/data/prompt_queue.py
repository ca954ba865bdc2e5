"""The prompts that the sampler has given out, and that have yet to be trained on."""

import math
from typing import Any, NamedTuple

from verl_lite.data.sampler import PromptSampler


class QueuedPrompt(NamedTuple):
    """One visit to a row. `step`, `attempt` and `place` together are unique in a run, and seed its episodes."""

    row: int
    epoch: int
    step: int
    attempt: int
    place: int


class PromptQueue:
    """`pending` holds every prompt that has not been trained on, filtered or dropped. A checkpoint saves it.

    With a number of `epochs`, no prompt comes from a later one, not even to replace another.
    """

    def __init__(self, sampler: PromptSampler, epochs: int | None = None) -> None:
        self.sampler = sampler
        self._epochs = math.inf if epochs is None else epochs
        self.pending: list[QueuedPrompt] = []
        self._step = 0
        self._attempt = 0

    def add_batch(self, size: int, step: int) -> None:
        """The batch is meant for this step. A second one for the same step is its next attempt."""
        if step > self._step:
            self._step = step
            self._attempt = 0
        else:
            self._attempt += 1
        rows = self.sampler.take(size, step).tolist()
        for place, row in enumerate(rows):
            self.pending.append(QueuedPrompt(row, self.sampler.epoch, self._step, self._attempt, place))

    def remove(self, done: set[QueuedPrompt]) -> None:
        self.pending = [queued for queued in self.pending if queued not in done]

    def has_batch(self, size: int) -> bool:
        return self.sampler.epoch_of_next(size) < self._epochs

    def usable(self) -> list[QueuedPrompt]:
        """A checkpoint may hold prompts from epochs that this launch does not ask for."""
        return [queued for queued in self.pending if queued.epoch < self._epochs]

    def can_fill(self, batch_size: int, gen_batch_size: int) -> bool:
        """Whether there may still be enough prompts for a step."""
        return self.has_batch(gen_batch_size) or len(self.usable()) >= batch_size

    def state(self) -> dict[str, Any]:
        return {"sampler": self.sampler.state(), "pending": self.pending, "last_draw": [self._step, self._attempt]}

    def restore(self, state: dict[str, Any]) -> None:
        self.sampler.restore(state["sampler"])
        self.pending = [QueuedPrompt(*numbers) for numbers in state.get("pending", [])]
        self._step, self._attempt = state.get("last_draw", (0, 0))
