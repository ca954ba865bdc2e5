"""The prompts that have been drawn, and have yet to be trained on."""

from typing import Any, NamedTuple

from verl_lite.data.sampler import PromptSampler


class Draw(NamedTuple):
    """One visit to a row. Its last three numbers are unique in a run, and seed its responses."""

    row: int
    epoch: int
    step: int
    attempt: int
    place: int


class PromptQueue:
    """`pending` holds every draw that has not been trained on, filtered or dropped. A checkpoint saves it."""

    def __init__(self, sampler: PromptSampler) -> None:
        self.sampler = sampler
        self.pending: list[Draw] = []
        self._step = self._attempt = 0

    def draw(self, count: int, step: int) -> None:
        """Add a batch that is meant for this step."""
        self._step, self._attempt = (step, 0) if step > self._step else (self._step, self._attempt + 1)
        rows, epoch = self.sampler.take(count).tolist(), self.sampler.epoch
        self.pending += [Draw(row, epoch, self._step, self._attempt, place) for place, row in enumerate(rows)]

    def settle(self, draws: set[Draw]) -> None:
        self.pending = [draw for draw in self.pending if draw not in draws]

    def has_used_up(self, epochs: int) -> bool:
        return self.sampler.epoch >= epochs and all(draw.epoch >= epochs for draw in self.pending)

    def state(self) -> dict[str, Any]:
        return {"sampler": self.sampler.state(), "pending": self.pending, "last_draw": [self._step, self._attempt]}

    def restore(self, state: dict[str, Any]) -> None:
        self.sampler.restore(state["sampler"])
        self.pending = [Draw(*draw) for draw in state.get("pending", [])]
        self._step, self._attempt = state.get("last_draw", (0, 0))
