"""What the scheduler asks of a model, and the decoder for a model that cannot be packed."""

from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from verl_lite.rollout.sampling import candidates_for, sample

Array = TypeVar("Array", np.ndarray, Tensor)
# It depends on the model and on the version of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Prefill(NamedTuple):
    """A new row's context but for its last token. The first `cached` of its `slots` are already filled."""

    seat: int
    tokens: np.ndarray
    slots: np.ndarray
    cached: int


class Placement(NamedTuple):
    """New entries of the table from a seat and a position to a slot."""

    seats: np.ndarray
    positions: np.ndarray
    slots: np.ndarray


class DecodeInputs(NamedTuple, Generic[Array]):
    """A line for each row: its last token and that token's position, and how it draws the `remaining` ones.

    A row's first `shared` slots may be those of other rows too. `stop_tokens` is filled up with -1, and `uniforms` has
    a column for each step of a burst.
    """

    seats: Array
    tokens: Array
    positions: Array
    shared: Array
    remaining: Array
    stop_tokens: Array
    uniforms: Array
    temperature: Array
    top_k: Array
    top_p: Array


class Drawn(NamedTuple):
    """Each is [row, step]. A row's tokens are -1 after its end."""

    tokens: np.ndarray
    log_probs: np.ndarray
    stopped: np.ndarray


class Decoder(Protocol):
    @property
    def burst(self) -> int:
        """The most steps that `decode` takes before the host sees a result."""
        ...

    def reserve(self, needed: int, expected: int, capacity: int) -> None:
        """Have `needed` slots now. The present rows would need `expected` if none of them stopped."""

    def prefill(self, rows: list[Prefill]) -> None: ...

    def decode(self, inputs: DecodeInputs[np.ndarray], placed: Placement, steps: int) -> Drawn: ...

    def release(self) -> None:
        """Free the keys and values."""


def as_tensors(inputs: DecodeInputs[np.ndarray], device: torch.device) -> DecodeInputs[Tensor]:
    return DecodeInputs(*(torch.from_numpy(np.array(column)).to(device, non_blocking=True) for column in inputs))


class StockDecoder:
    """One row at a time, with the model's own cache. It has no use for slots."""

    burst = 1

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._unread: list[int] = []
        self._cache: dict[str, Any] = {}

    def reserve(self, needed: int, expected: int, capacity: int) -> None:
        pass

    def prefill(self, rows: list[Prefill]) -> None:
        (row,) = rows
        self._unread, self._cache = row.tokens.tolist(), {}

    def decode(self, inputs: DecodeInputs[np.ndarray], placed: Placement, steps: int) -> Drawn:
        input_ids = torch.tensor([[*self._unread, *inputs.tokens.tolist()]], device=self._device)
        output = self._model(input_ids=input_ids, use_cache=True, **self._cache)
        self._unread, self._cache = [], {name: cache for name, cache in output.items() if name in CACHE_NAMES}
        if not self._cache:
            raise NotImplementedError("This model returns no cache, so it needs actor_rollout_ref.rollout.name=vllm")
        row, logits = as_tensors(inputs, self._device), output.logits[:, -1]
        candidates = candidates_for(inputs.top_k, inputs.top_p)
        drawn = sample(logits, row.uniforms[:, 0], row.temperature, row.top_k, row.top_p, candidates)
        tokens, log_probs = (column.cpu().numpy()[:, None] for column in drawn)
        return Drawn(tokens, log_probs, np.isin(tokens, inputs.stop_tokens))

    def release(self) -> None:
        self._cache = {}
