"""What a generation engine must do."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
from torch import Tensor

from verl_lite.engine.weights import Weights
from verl_lite.progress import report_progress

FinishReason = Literal["stop", "length", "abort"]


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy, and `top_k` 0 is no limit. A stop token ends a response and is part of it."""

    max_tokens: int
    stop_tokens: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0


@dataclass(frozen=True, eq=False)
class Request:
    """`keep_cache` says that a later request may extend this one, so its keys and values are worth keeping."""

    id: int
    prompt: np.ndarray
    sampling: Sampling
    seed: int
    keep_cache: bool = False


@dataclass(frozen=True, eq=False)
class Completion:
    """For each token that was drawn: its id, its log-prob, and the version of the weights that drew it."""

    id: int
    tokens: np.ndarray
    log_probs: np.ndarray
    versions: np.ndarray
    finish_reason: FinishReason


class RolloutEngine(Protocol):
    """Each request that is added comes back exactly once, from `step` or from `abort`.

    engine.load_weights(actor.named_weights(), version=0)
    engine.add([Request(7, prompt, Sampling(max_tokens=64), seed=1)])
    while engine.unfinished:
        completions += engine.step()
    """

    @property
    def unfinished(self) -> int:
        """The number of requests that have not come back yet."""
        ...

    def add(self, requests: Sequence[Request]) -> None:
        """Queue these behind the others. The engine may be asleep."""

    def step(self) -> list[Completion]:
        """Draw one token or a few for the requests that fit, and return those that ended."""
        ...

    def drawn_since(self, starts: Mapping[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        """For each request that is decoding: its id, and its tokens so far from `starts[id]` on, or else from 0."""
        ...

    def abort(self, ids: Iterable[int]) -> list[Completion]:
        """End these with the tokens that they have. An id that has already come back is ignored."""
        ...

    def load_weights(self, weights: Weights, version: int) -> None:
        """Wake up with these weights. Unfinished requests keep their tokens, but nothing that the old ones computed."""

    def sleep(self) -> None:
        """Give memory back until the next `load_weights`."""


def generate(engine: RolloutEngine, requests: Sequence[Request]) -> list[Completion]:
    """Run these to their end on an engine that has no others. The result is in their order."""
    engine.add(requests)
    by_id: dict[int, Completion] = {}
    while engine.unfinished:
        by_id.update((completion.id, completion) for completion in engine.step())
    return [by_id[request.id] for request in requests]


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
