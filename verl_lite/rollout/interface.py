"""What a generation engine must do."""

from collections.abc import Awaitable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import numpy as np
from torch import Tensor

from verl_lite.batch import Context
from verl_lite.models.census import Census
from verl_lite.models.weights import Weights
from verl_lite.utils.progress import report_progress

FinishReason = Literal["stop", "length", "abort"]
# Every engine gives these two columns: each token's log-prob, and the version of the weights that drew it.
LOG_PROBS = "rollout_log_probs"
VERSIONS = "rollout_versions"
# With a `kept_width`, also these two: the tokens among which each was drawn, and their number (see `truncation.py`).
KEPT_IDS = "kept_ids"
KEPT_COUNT = "rollout_kept_tokens"


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy, and `top_k` 0 is no limit. A stop token ends a response and is part of it.

    With a `kept_width`, log-probs are normalised over the tokens that were kept, where those are at most so many.
    """

    max_tokens: int
    stop_tokens: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    stop_strings: tuple[str, ...] = ()  # Engines ignore these. `StopStrings` looks for them.
    min_p: float = 0.0
    kept_width: int = 0
    wants_routes: bool = False


@dataclass(frozen=True, eq=False)
class Request:
    """`keep_cache` says that a later request may extend this one, so its keys and values are worth keeping."""

    id: int
    prompt: Context
    sampling: Sampling
    seed: int
    keep_cache: bool = False


@dataclass(frozen=True, eq=False)
class Completion:
    """The tokens that were drawn. Each array in `columns` has an entry for each of them.

    Whatever columns an engine gives travel with the tokens, under their names, to any estimator or loss that asks.
    `routes` is [token, layer, choice]: the experts of the prompt's and of the drawn tokens, but for the last.
    On the driver, the worker's `records` stand for the routes and the kept tokens.
    """

    id: int
    tokens: np.ndarray
    columns: dict[str, np.ndarray]
    finish_reason: FinishReason
    routes: np.ndarray | None = None
    records: Any = None


class Generate(Protocol):
    """How an episode asks for the model's next turn, of at most `room` tokens. The answer has the turn's text too."""

    def __call__(
        self, context: Context, room: int, stop: tuple[str, ...] = (), /
    ) -> Awaitable[tuple[Completion, str]]: ...


class RolloutEngine(Protocol):
    """Each request that is added comes back exactly once, from `step` or from `abort`.

    engine.load_weights(actor.named_weights(), version=0)
    engine.add([Request(7, Context(prompt), Sampling(max_tokens=64), seed=1)])
    while engine.unfinished:
        completions += engine.step()
    """

    @property
    def unfinished(self) -> int:
        """The number of requests that have not come back yet."""
        ...

    def add(self, requests: Sequence[Request]) -> None:
        """Queue these requests behind the others. The engine may be asleep."""

    def step(self) -> list[Completion]:
        """Generate one token or a few for the requests that fit, and return the requests that ended."""
        ...

    def drawn_since(self, starts: Mapping[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        """For each request that is decoding: its id, and its tokens so far from `starts[id]` on, or else from 0."""
        ...

    def abort(self, ids: Iterable[int]) -> list[Completion]:
        """End these requests with the tokens that they have. An id that has already come back is ignored."""
        ...

    def load_weights(self, weights: Weights, version: int) -> None:
        """Wake up with these weights. Unfinished requests keep their tokens, but nothing that the old ones computed."""

    def census(self) -> Census:
        """The values of the weights that this rank holds. The engine must be awake."""
        ...

    def sleep(self) -> None:
        """Give memory back until the next `load_weights`."""


def generate(engine: RolloutEngine, requests: Sequence[Request]) -> list[Completion]:
    """Run the requests to their end on an engine that has no others. The completions come in the requests' order."""
    engine.add(requests)
    by_id: dict[int, Completion] = {}
    while engine.unfinished:
        for completion in engine.step():
            by_id[completion.id] = completion
    return [by_id[request.id] for request in requests]


class AccountedWeights:
    """A stream of weights that knows whether exactly the expected tensors were read from it."""

    def __init__(self, weights: Weights, expected: Iterable[str]) -> None:
        self._weights = weights
        self._waiting = set(expected)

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
