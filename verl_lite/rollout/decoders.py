"""What the scheduler asks of a model."""

from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

Array = TypeVar("Array", np.ndarray, Tensor)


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
