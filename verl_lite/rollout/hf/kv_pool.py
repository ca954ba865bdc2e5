"""The keys and values of every row that decodes, in one pool of slots."""

from typing import Any

import torch
from torch import Tensor

from verl_lite.attention.linear import Inputs, State, empty_state
from verl_lite.attention.plan import planned_inputs
from verl_lite.attention.varlen import AttentionOptions
from verl_lite.devices.transfer import to_device
from verl_lite.rollout.hf.decoders import Placement


class LayerCache:
    """One layer's `keys` and `values`, each [slot, KV head, head size], and their `addresses` for the Triton kernel."""

    def __init__(self, key: Tensor, value: Tensor) -> None:
        self.keys = key.new_empty(0, *key.shape[1:])
        self.values = value.new_empty(0, *value.shape[1:])
        self.addresses = torch.zeros(2, dtype=torch.int64, device=key.device)
        self.slot_bytes = key[0].nbytes + value[0].nbytes

    def resize(self, slots: int) -> None:
        """The slots that remain keep their content."""
        self.keys = _resized(self.keys, slots)
        self.values = _resized(self.values, slots)
        addresses = torch.tensor([self.keys.data_ptr(), self.values.data_ptr()])
        self.addresses.copy_(addresses, non_blocking=True)


class LayerStates:
    """A linear-attention layer's state for each batch slot. It takes memory only for the slots that were used."""

    def __init__(self, one_row: State) -> None:
        self.row_bytes = sum(part.nbytes for part in one_row)
        self.all = State(*(part[:0] for part in one_row))

    def resize(self, rows: int) -> None:
        self.all = State(*(_resized(part, rows) for part in self.all))

    def write(self, batch_slots: Tensor, states: State) -> None:
        for part, new in zip(self.all, states, strict=True):
            part.index_copy_(0, batch_slots, new)


class KVPool:
    """Every layer's cache. `table[batch_slot, position]` is a KV slot, which is the same in every layer.

    Each attention module holds its part as `layer_cache`. Looked up by number, it would make every layer compile anew.
    """

    def __init__(self, model: Any, device: torch.device, max_rows: int, context: int) -> None:
        self.table = torch.zeros(max_rows, context, dtype=torch.int32, device=device)
        self._size = 0
        survey = _Survey()
        zero = torch.zeros(1, 1, dtype=torch.int64, device=device)
        model(**planned_inputs(input_ids=zero, positions=zero, plan=survey))
        self.layers = survey.layers
        self.states = survey.states
        self.state_bytes = sum(layer.row_bytes for layer in self.states)
        # A module that attends twice in a step, as a looped layer does, would overwrite its own keys.
        self.fits_the_model = len(survey.modules) == len(survey.layers)
        self.slot_bytes = sum(layer.slot_bytes for layer in self.layers)

    def reserve(self, needed: int, expected: int, capacity: int) -> None:
        """The pool takes memory as rows need it. Growing copies the pool, so it grows by half at least."""
        if needed > self._size:
            wanted = max(expected, self._size * 3 // 2)
            self._resize(min(capacity, wanted))

    def release(self) -> None:
        self._resize(0)
        for layer in self.states:
            layer.resize(0)

    def clear_states(self, batch_slots: list[int]) -> None:
        if not self.states:
            return
        index = to_device(batch_slots, self.table.device)
        for layer in self.states:
            if max(batch_slots) >= len(layer.all.tail):
                layer.resize(max(batch_slots) + 1)
            for part in layer.all:
                part.index_fill_(0, index, 0)

    def copy_states(self, source_of: dict[int, int]) -> None:
        """From one batch slot to another."""
        if not source_of:
            return
        targets = to_device(list(source_of), self.table.device)
        sources = to_device(list(source_of.values()), self.table.device)
        for layer in self.states:
            layer.write(targets, layer.all.take(sources))

    def place(self, placement: Placement) -> None:
        device = self.table.device
        batch_slots = to_device(placement.batch_slots, device)
        positions = to_device(placement.positions, device)
        self.table[batch_slots, positions] = to_device(placement.kv_slots, device, torch.int32)

    def _resize(self, slots: int) -> None:
        self._size = slots
        for layer in self.layers:
            layer.resize(slots)


class _Survey:
    """An attention plan that only finds the model's attention modules, and the shapes of their keys and values."""

    def __init__(self) -> None:
        self.layers: list[LayerCache] = []
        self.states: list[LayerStates] = []
        self.modules: set[Any] = set()
        self.dynamic_tensors: list[Tensor] | None = None

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        module.layer_cache = LayerCache(key, value)
        self.layers.append(module.layer_cache)
        self.modules.add(module)
        return value.repeat_interleave(query.shape[1] // value.shape[1], 1)

    def recur(self, module: Any, inputs: Inputs) -> Tensor:
        module.layer_states = LayerStates(empty_state(module, inputs, sequences=1))
        self.states.append(module.layer_states)
        return inputs.mixed.new_zeros(1, module.num_v_heads, module.head_v_dim)


def _resized(tensor: Tensor, slots: int) -> Tensor:
    resized = tensor.new_empty(slots, *tensor.shape[1:])
    resized[: len(tensor)] = tensor[:slots]
    return resized
