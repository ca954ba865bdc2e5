"""What a generation engine must do."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from torch import Tensor

from verl_lite.batch import Batch, Ragged
from verl_lite.progress import report_progress

Weights = Iterable[tuple[str, Tensor]]


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy, and `top_k` 0 is no limit. A stop token ends a response and is part of it."""

    max_tokens: int
    stop_tokens: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


class RolloutEngine(Protocol):
    def load_weights(self, weights: Weights) -> None:
        """Wake up with these weights, and forget all that was computed with the old ones."""

    def generate(self, batch: Batch, sampling: Sampling) -> Batch:
        """From `prompt_ids`, `group` and `seed` to `response_ids` and `rollout_log_probs`."""
        ...

    def sleep(self) -> None:
        """Give memory back until the next `load_weights`."""


def responses(tokens: list[list[int]], log_probs: list[list[float]]) -> Batch:
    return Batch(
        {
            "response_ids": Ragged.from_rows(tokens, np.int32),
            "rollout_log_probs": Ragged.from_rows(log_probs, np.float32),
        }
    )


class AccountedWeights:
    """A stream of weights that knows whether exactly the expected tensors were read from it."""

    def __init__(self, weights: Weights, expected: Iterable[str]) -> None:
        self._weights, self._waiting = weights, set(expected)

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self._weights:
            if name not in self._waiting:
                raise RuntimeError(f"The weight sync sent {name}, which the rollout's model lacks or already has")
            self._waiting.remove(name)
            report_progress()
            yield name, tensor

    def check_complete(self) -> None:
        if self._waiting:
            raise RuntimeError(f"The weight sync left out {len(self._waiting)} tensor(s): {sorted(self._waiting)[:8]}")
