"""What the scheduler asks of a model."""

from typing import Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from verl_lite.batch import Media
from verl_lite.models.picture_places import Stretch

Array = TypeVar("Array", np.ndarray, Tensor)
# The names of what a decoder may record for each token that it reads.
ROUTES, LIKELIEST_IDS, LIKELIEST_LOG_PROBS = "routes", "likeliest ids", "likeliest log-probs"


class Prefill(NamedTuple):
    """A new row's context, but for its last token. The first `cached` of its `kv_slots` are already filled.

    A row with a `twin` has the same context as the row in that batch slot, which starts with it.
    """

    batch_slot: int
    tokens: np.ndarray
    kv_slots: np.ndarray
    cached: int
    prompt_length: int
    media: tuple[Media, ...] = ()
    twin: int | None = None

    @property
    def has_new_tokens(self) -> bool:
        return self.cached < len(self.tokens)

    @property
    def stretch(self) -> Stretch:
        """The new tokens."""
        return Stretch(self.media, self.cached, len(self.tokens) - self.cached)


class Placement(NamedTuple):
    """New entries for the table that leads from a batch slot and a position to a KV slot."""

    batch_slots: np.ndarray
    positions: np.ndarray
    kv_slots: np.ndarray


class DecodeInputs(NamedTuple, Generic[Array]):
    """What a burst of decode steps starts from. Each array has an entry for each row."""

    batch_slots: Array
    tokens: Array  # The row's last token.
    positions: Array  # The last token's position.
    shifts: Array  # What the row's pictures add to its rotary positions.
    shared: Array  # How many of the row's first KV slots other rows may use too.
    remaining: Array  # How many more tokens the row may generate.
    stop_tokens: Array  # [row, stop token], padded with -1.
    uniforms: Array  # [row, step]: the random number with which each token is sampled.
    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    kept_width: Array


class DecodeOutputs(NamedTuple):
    """What a burst sampled, in arrays of [row, step]. A row's tokens are -1 after its end."""

    tokens: np.ndarray
    log_probs: np.ndarray
    stopped: np.ndarray
    records: dict[str, np.ndarray]


class Decoder(Protocol):
    @property
    def burst(self) -> int:
        """The most steps that `decode` takes before the host sees a result."""
        ...

    @property
    def has_states(self) -> bool:
        """Whether a row has a recurrent state. Its keys and values are then of no use without it."""
        ...

    def reserve(self, needed: int, expected: int, capacity: int) -> None:
        """Have `needed` KV slots now. The present rows would need `expected` if none of them stopped."""

    def prefill(self, rows: list[Prefill]) -> dict[str, np.ndarray]:
        """Returns its records for the rows' new tokens, end to end."""
        ...

    def decode(self, inputs: DecodeInputs[np.ndarray], placement: Placement, steps: int) -> DecodeOutputs: ...

    def release(self) -> None:
        """Free the keys and values."""


def as_tensors(inputs: DecodeInputs[np.ndarray], device: torch.device) -> DecodeInputs[Tensor]:
    """The tensors are copies, since a decode step changes them in place."""
    tensors = [torch.from_numpy(np.array(column)).to(device, non_blocking=True) for column in inputs]
    return DecodeInputs(*tensors)
