"""The attention plans that read and write the KV pool: one for prefill, and two kernels for decoding."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from verl_lite.engine.attention import AttentionPlan
from verl_lite.engine.fast_path import relative_gap
from verl_lite.engine.segments import Sequences, to_device
from verl_lite.engine.traits import AttentionTraits
from verl_lite.engine.varlen import AttentionOptions, VarlenKernel, soft_cap
from verl_lite.rollout.decoders import Prefill
from verl_lite.rollout.kv_pool import LayerCache

# (the table, and each row's seat, length with its new token, and shared length) -> the plan for one decode step
DecodeAttention = Callable[[Tensor, Tensor, Tensor, Tensor], AttentionPlan]


class PrefillAttention:
    def __init__(self, rows: list[Prefill], kernel: VarlenKernel, device: torch.device) -> None:
        self.dynamic_tensors: list[Tensor] | None = None
        new, every = [row.slots[row.cached :] for row in rows], [row.slots for row in rows]
        self._kernel, self._new_slots = kernel, to_device(np.concatenate(new), device)
        self._sequences = Sequences(list(map(len, new)), list(map(len, every)), every, device)

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        cache = module.layer_cache
        cache.keys[self._new_slots], cache.values[self._new_slots] = key, value
        return self._kernel(query, cache.keys, cache.values, self._sequences, options)


class TritonAttention:
    """It has fixed shapes and never reads the device. A row of length 0 is skipped."""

    def __init__(self, table: Tensor, seats: Tensor, lengths: Tensor, shared: Tensor) -> None:
        self._table, self._seats, self._lengths = table, seats, lengths
        self.dynamic_tensors: list[Tensor] | None = [seats, lengths]

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        new = (query.contiguous(), key.contiguous(), value.contiguous())
        places = (module.layer_cache.addresses, self._table, self._seats, self._lengths)
        settings = (options.scale, options.window, options.softcap, options.chunked, options.sinks)
        return _paged_attention(*new, *places, *settings)


@torch.library.custom_op("verl_lite::paged_attention", mutates_args=())
def _paged_attention(
    query: Tensor, key: Tensor, value: Tensor, addresses: Tensor, table: Tensor, seats: Tensor, lengths: Tensor,
    scale: float, window: int | None, softcap: float | None, chunked: bool, sinks: Tensor | None,
) -> Tensor:  # fmt: skip
    from verl_lite.triton_kernels.paged_attention import attend

    return attend(query, key, value, addresses, table, seats, lengths, scale, window, softcap, chunked, sinks)


_paged_attention.register_fake(lambda query, *_: torch.empty_like(query))


class TorchAttention:
    """Plain torch. The rows of a prompt are stacked, so that one product reads its keys for all of them."""

    def __init__(self, table: Tensor, seats: Tensor, lengths: Tensor, shared: Tensor) -> None:
        self.dynamic_tensors: list[Tensor] | None = None
        self._new_slots = table[seats, lengths - 1].long()
        # Rows that share a slot share all those before it.
        last_shared = torch.where(shared > 0, table[seats, shared - 1], -1)
        prompts, self._prompt_of_row = last_shared.unique(return_inverse=True)
        rows = torch.arange(len(seats), device=table.device)
        self._member = prompts.new_empty(len(prompts), dtype=torch.int64).scatter_(0, self._prompt_of_row, rows)
        self._place_in_stack = (self._prompt_of_row[:, None] == self._prompt_of_row).tril(-1).sum(1)

        self._spans = [int(shared.max()), int((lengths - shared).max())]
        in_prompt, in_own = (torch.arange(span, device=table.device) for span in self._spans)
        last, own = lengths[:, None] - 1, shared[:, None] + in_own
        positions = torch.cat([torch.where(in_prompt < shared[:, None], in_prompt, last + 1), own], 1)
        self._last = last
        self._distance = last - positions  # It is negative for padding, which reads the row's newest slot.
        self._slots = table[seats[:, None], torch.minimum(positions, last)].long()
        self._masks: dict[tuple[int | None, bool], Tensor] = {}
        self._indices: dict[int, tuple[Tensor, ...]] = {}

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        cache, kv_heads = module.layer_cache, key.shape[1]
        cache.keys[self._new_slots], cache.values[self._new_slots] = key, value
        of_prompts, of_rows, stack, unstack = self._indices_for(kv_heads)

        def gather(pool: Tensor, index: Tensor) -> Tensor:
            return pool.flatten(0, 1).index_select(0, index.flatten()).view(*index.shape, pool.shape[-1])

        def by_prompt(per_row: Tensor, per_prompt: Tensor) -> Tensor:
            """[row and KV head, query head, a] times its prompt's [a, b]."""
            stacked = per_row.index_select(0, stack).unflatten(0, (len(per_prompt), -1)).flatten(1, 2)
            return (stacked @ per_prompt).flatten(0, 1).unflatten(0, (len(stack), -1)).index_select(0, unstack)

        query = (query * options.scale).reshape(len(query) * kv_heads, -1, query.shape[-1])
        scores = torch.cat(
            [by_prompt(query, gather(cache.keys, of_prompts).mT), query @ gather(cache.keys, of_rows).mT], -1
        )
        scores = soft_cap(scores.float(), options.softcap).unflatten(0, (-1, kv_heads)).add_(self._mask(options))
        weights = scores.softmax(-1)
        if options.sinks is not None:
            weights *= (scores.logsumexp(-1) - options.sinks.view(kv_heads, -1)).sigmoid()[..., None]
        on_prompt, on_own = weights.flatten(0, 1).to(query.dtype).split(self._spans, -1)
        # A weighted bag of the pool's rows reads them in place.
        bags = of_rows.repeat_interleave(query.shape[1], 0)
        own = embedding_bag(bags, cache.values.flatten(0, 1), mode="sum", per_sample_weights=on_own.reshape(bags.shape))
        return (by_prompt(on_prompt, gather(cache.values, of_prompts)).flatten(0, 1) + own).unflatten(0, (len(key), -1))

    def _mask(self, options: AttentionOptions) -> Tensor:
        """It is added to the scores, which is ten times as fast on a CPU as filling them in."""
        if (kind := (options.window, options.chunked)) not in self._masks:
            self._masks[kind] = torch.where(options.hides(self._last, self._distance), -torch.inf, 0.0)[:, None, None]
        return self._masks[kind]

    def _indices_for(self, kv_heads: int) -> tuple[Tensor, ...]:
        """Into the pool for the prompts and for the rows' own tokens; from rows to their prompts' stacks, and back."""
        if kv_heads not in self._indices:
            heads, height = torch.arange(kv_heads, device=self._slots.device), int(self._place_in_stack.max()) + 1
            of_prompts, of_rows = (self._slots[:, None] * kv_heads + heads[:, None]).split(self._spans, -1)
            unstack = (
                (self._prompt_of_row[:, None] * kv_heads + heads) * height + self._place_in_stack[:, None]
            ).ravel()
            stack = unstack.new_zeros(len(self._member) * kv_heads * height)  # An empty place is never read.
            stack[unstack] = torch.arange(len(unstack), device=stack.device)
            pool = (part.flatten(0, 1).contiguous() for part in (of_prompts[self._member], of_rows))
            self._indices[kv_heads] = (*pool, stack, unstack)
        return self._indices[kv_heads]


def gap_of_triton(like: LayerCache, heads: int, traits: AttentionTraits) -> float:
    """The largest relative error of the kernel's results and of what it writes, with and without a window."""
    generator, device, (_, kv_heads, size) = torch.Generator().manual_seed(0), like.keys.device, like.keys.shape
    table = torch.randperm(300, generator=generator).view(3, 100).to(device, torch.int32)
    rows = [to_device(column, device) for column in ([2, 0], [1, 99], [0, 70])]
    shapes = [(2, heads), (2, kv_heads), (2, kv_heads), (300, kv_heads), (300, kv_heads)]
    query, key, value, *content = (torch.randn(*shape, size, generator=generator).to(like.keys) for shape in shapes)

    def results(kernel: DecodeAttention, options: AttentionOptions) -> list[Tensor]:
        cache = LayerCache(key, value)
        cache.keys, cache.values = content
        cache.resize(300)
        module: Any = SimpleNamespace(layer_cache=cache)
        output = kernel(table, *rows).attend(module, query, key, value, options)
        return [*output, cache.keys - content[0], cache.values - content[1]]

    kinds = traits.trial_options(heads, device, query.dtype)
    pairs = (zip(results(TritonAttention, one), results(TorchAttention, one), strict=True) for one in kinds)
    return torch.tensor([relative_gap([ours], [expected]) for pair in pairs for ours, expected in pair]).max().item()
