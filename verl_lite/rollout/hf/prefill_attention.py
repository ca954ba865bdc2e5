"""The attention plan for prefill, which writes the KV pool and reads what it already holds."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from verl_lite.attention.both_ways import Block, with_blocks
from verl_lite.attention.linear import Inputs, Runs, empty_state
from verl_lite.attention.segments import Sequences
from verl_lite.attention.varlen import AttentionOptions, VarlenKernel
from verl_lite.devices.transfer import to_device
from verl_lite.rollout.hf.decoders import Prefill
from verl_lite.rollout.hf.kv_pool import LayerCache

# An operator takes only tensors and numbers. So it finds its plan and its cache here, by the cache's `addresses`.
_under_way: dict[int, tuple["PrefillAttention", LayerCache]] = {}


class PrefillAttention:
    """Writes the new tokens' keys and values to the pool, and then attends to each row's whole context there."""

    def __init__(
        self, rows: list[Prefill], kernel: VarlenKernel, device: torch.device, both_ways: bool = False
    ) -> None:
        self._blocks = _blocks_of(rows, device) if both_ways else []
        self._kernel = kernel
        self._rows = rows
        new_slots = [row.kv_slots[row.cached :] for row in rows]
        all_slots = [row.kv_slots for row in rows]
        self._new_slots = to_device(np.concatenate(new_slots), device)
        query_lengths = [len(slots) for slots in new_slots]
        key_lengths = [len(slots) for slots in all_slots]
        self._sequences = Sequences(query_lengths, key_lengths, all_slots, device)
        # A compiled layer takes any number of tokens but 1.
        self.dynamic_tensors: list[Tensor] | None = [self._new_slots] if sum(query_lengths) > 1 else None

    @contextmanager
    def reading(self, caches: list[LayerCache]) -> Iterator[None]:
        """The forward pass runs in this block."""
        _under_way.update({cache.addresses.data_ptr(): (self, cache) for cache in caches})
        try:
            yield
        finally:
            _under_way.clear()

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if not torch.compiler.is_compiling():
            return self.attend_in(module.layer_cache, query, key, value, options)
        settings = (options.scale, options.window, options.softcap, options.chunked, options.sinks)
        return _prefill_attention(query, key, value, module.layer_cache.addresses, *settings)

    def attend_in(
        self, cache: LayerCache, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
    ) -> Tensor:
        cache.keys[self._new_slots] = key
        cache.values[self._new_slots] = value
        output = self._kernel(query, cache.keys, cache.values, self._sequences, options)
        return with_blocks(output, query, cache.keys, cache.values, self._blocks, options)

    def recur(self, module: Any, inputs: Inputs) -> Tensor:
        """With states nothing is cached, so each row starts from an empty one."""
        runs, batch_slots, in_order = self._runs
        output, states = runs.run(module, inputs, empty_state(module, inputs, len(self._rows)))
        module.layer_states.write(batch_slots, states)
        return output.index_select(0, in_order)

    @cached_property
    def _runs(self) -> tuple[Runs, Tensor, Tensor]:
        device = self._sequences.device
        ends = accumulate(self._sequences.query_lengths, initial=0)
        runs = Runs([range(start, stop) for start, stop in pairwise(ends)], device)
        return (
            runs,
            to_device([row.batch_slot for row in self._rows], device),
            to_device(np.argsort(runs.tokens), device),
        )


@torch.library.custom_op("verl_lite::prefill_attention", mutates_args=())
def _prefill_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addresses: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    chunked: bool,
    sinks: Tensor | None,
) -> Tensor:
    """To torch.compile this is one operator, so a layer's graph serves any rows and any size of the pool."""
    plan, cache = _under_way[addresses.data_ptr()]
    options = AttentionOptions(scale, window, softcap, chunked, sinks)
    return plan.attend_in(cache, query, key, value, options).contiguous()


_prefill_attention.register_fake(lambda query, *_: query.new_empty(query.shape))


def _blocks_of(rows: list[Prefill], device: torch.device) -> list[Block]:
    blocks = []
    at = 0
    for row in rows:
        for item in row.stretch.own_media:
            as_queries = item.moved(at - row.cached)
            blocks.append(Block(as_queries.start, as_queries.stop, to_device(row.kv_slots[: item.stop], device)))
        at += row.stretch.length
    return blocks
