"""The keys and values of every row that decodes, in one pool of slots."""

from typing import Any

import torch
from torch import Tensor

from verl_lite.engine.attention import planned_inputs
from verl_lite.engine.segments import to_device
from verl_lite.engine.varlen import AttentionOptions
from verl_lite.rollout.decoders import Placement


class LayerCache:
    """One layer's `keys` and `values`, each [slot, KV head, head size], and their `addresses` for the Triton kernel."""

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.keys, self.values = key.new_empty(0, *key.shape[1:]), value.new_empty(0, *value.shape[1:])
        self.addresses = torch.zeros(2, dtype=torch.int64, device=key.device)
        self.slot_bytes = key[0].nbytes + value[0].nbytes

    def resize(self, slots: int) -> None:
        """What is in the remaining slots stays."""
        self.keys, self.values = (_resized(tensor, slots) for tensor in (self.keys, self.values))
        self.addresses.copy_(torch.tensor([self.keys.data_ptr(), self.values.data_ptr()]), non_blocking=True)


class KVPool:
    """`table[seat, position]` is a slot, which is the same in every layer.

    Each attention module holds its part as `layer_cache`. Looked up by number, it would make every layer compile anew.
    """

    def __init__(self, model: Any, device: torch.device, seats: int, context: int) -> None:
        self.table = torch.zeros(seats, context, dtype=torch.int32, device=device)
        self._size, survey, token = 0, _Survey(), torch.zeros(1, 1, dtype=torch.int64, device=device)
        model(**planned_inputs(token, token, survey))
        self.layers = survey.layers
        self.slot_bytes = sum(layer.slot_bytes for layer in self.layers)

    def reserve(self, needed: int, expected: int, capacity: int) -> None:
        """It takes memory as rows need it. Growing copies the pool, so it grows by half at least."""
        if needed > self._size:
            self._resize(min(capacity, max(expected, self._size * 3 // 2)))

    def release(self) -> None:
        self._resize(0)

    def place(self, placed: Placement) -> None:
        seats, positions = (to_device(index, self.table.device) for index in placed[:2])
        self.table[seats, positions] = to_device(placed.slots, self.table.device, torch.int32)

    def _resize(self, slots: int) -> None:
        self._size = slots
        for layer in self.layers:
            layer.resize(slots)


class _Survey:
    """An attention plan that only finds the model's attention modules, and the shapes of their keys and values."""

    def __init__(self) -> None:
        self.layers: list[LayerCache] = []
        self.dynamic_tensors: list[Tensor] | None = None

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        module.layer_cache = LayerCache(key, value)
        self.layers.append(module.layer_cache)
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1)


def _resized(tensor: Tensor, slots: int) -> Tensor:
    resized = tensor.new_empty(slots, *tensor.shape[1:])
    resized[: len(tensor)] = tensor[:slots]
    return resized
