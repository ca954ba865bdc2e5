"""The two attention plans for decoding, which read and write the KV pool."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from verl_lite.attention.linear import Inputs, advance
from verl_lite.attention.plan import AttentionPlan
from verl_lite.attention.varlen import AttentionOptions, soft_cap

# (the pool's table, and each row's batch slot, length with its new token, and shared length) -> one step's plan
DecodeAttention = Callable[[Tensor, Tensor, Tensor, Tensor], AttentionPlan]


class _Decoding:
    """One step of each row's recurrent state."""

    _batch_slots: Tensor

    def recur(self, module: Any, inputs: Inputs) -> Tensor:
        one_token_each = Inputs(inputs.mixed[:, None], inputs.decay[:, None], inputs.beta[:, None], inputs.taps)
        before = module.layer_states.all.take(self._batch_slots)
        output, after = advance(module, one_token_each, before, torch.ones_like(self._batch_slots))
        module.layer_states.write(self._batch_slots, after)
        return output[:, 0]


class TritonAttention(_Decoding):
    """Decoding with our Triton kernel, which has fixed shapes and never waits. A row of length 0 is skipped."""

    def __init__(self, table: Tensor, batch_slots: Tensor, lengths: Tensor, shared: Tensor) -> None:
        self._table = table
        self._batch_slots = batch_slots
        self._lengths = lengths
        self.dynamic_tensors: list[Tensor] | None = [batch_slots, lengths]

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        return _paged_attention(
            query.contiguous(),
            key.contiguous(),
            value.contiguous(),
            module.layer_cache.addresses,
            self._table,
            self._batch_slots,
            self._lengths,
            options.scale,
            options.window,
            options.softcap,
            options.chunked,
            options.sinks,
        )


@torch.library.custom_op("verl_lite::paged_attention", mutates_args=())
def _paged_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    addresses: Tensor,
    table: Tensor,
    batch_slots: Tensor,
    lengths: Tensor,
    scale: float,
    window: int | None,
    softcap: float | None,
    chunked: bool,
    sinks: Tensor | None,
) -> Tensor:
    from verl_lite.triton_kernels.paged_attention import attend

    return attend(query, key, value, addresses, table, batch_slots, lengths, scale, window, softcap, chunked, sinks)


_paged_attention.register_fake(lambda query, *_: torch.empty_like(query))


class _Indices(NamedTuple):
    """`TorchAttention`'s indices for one number of heads. The first three point into a pool of [slot * KV head]."""

    prompt_entries: Tensor  # [prompt * KV head, shared token]
    own_entries: Tensor  # [row * KV head, own token]
    bags: Tensor  # [row * query head, own token]
    stack: Tensor  # For each place in the prompts' stacks, its row and KV head.
    unstack: Tensor  # For each row and KV head, its place in the stacks.


class TorchAttention(_Decoding):
    """Decoding in plain torch. The rows of a prompt are stacked, so that one product reads its keys for all of them.

    A row's keys are its prompt's shared tokens and then its own tokens. Each part is padded to the longest of any row.
    """

    def __init__(self, table: Tensor, batch_slots: Tensor, lengths: Tensor, shared: Tensor) -> None:
        device = table.device
        self._batch_slots = batch_slots
        self.dynamic_tensors: list[Tensor] | None = None
        self._new_slots = table[batch_slots, lengths - 1].long()

        # Rows that share a KV slot share all those before it, so the last shared slot identifies a prompt.
        last_shared = torch.where(shared > 0, table[batch_slots, shared - 1], -1)
        prompts, self._prompt_of_row = last_shared.unique(return_inverse=True)
        if len(prompts) == len(batch_slots):  # With nothing to share, a row's own tokens are the faster kind.
            shared = torch.zeros_like(shared)
        rows = torch.arange(len(batch_slots), device=device)
        self._a_row_of_prompt = prompts.new_empty(len(prompts), dtype=torch.int64)
        self._a_row_of_prompt.scatter_(0, self._prompt_of_row, rows)
        has_same_prompt = self._prompt_of_row[:, None] == self._prompt_of_row
        self._place_in_stack = has_same_prompt.tril(-1).sum(1)

        prompt_width = int(shared.max())
        own_width = int((lengths - shared).max())
        self._widths = [prompt_width, own_width]
        self._query_positions = lengths[:, None] - 1
        # Padding gets a position after the query's, so the mask hides it. It reads the row's newest slot.
        prompt_positions = torch.arange(prompt_width, device=device)
        prompt_positions = torch.where(prompt_positions < shared[:, None], prompt_positions, self._query_positions + 1)
        own_positions = shared[:, None] + torch.arange(own_width, device=device)
        key_positions = torch.cat([prompt_positions, own_positions], 1)
        self._distances = self._query_positions - key_positions
        self._kv_slots = table[batch_slots[:, None], torch.minimum(key_positions, self._query_positions)].long()

        # Layers of one kind share their mask and their indices.
        self._masks: dict[tuple[int | None, bool], Tensor] = {}
        self._indices: dict[tuple[int, int], _Indices] = {}

    def attend(self, module: Any, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        cache = module.layer_cache
        cache.keys[self._new_slots] = key
        cache.values[self._new_slots] = value
        rows, kv_heads, _ = key.shape
        heads = (query.shape[1], kv_heads)
        if heads not in self._indices:
            self._indices[heads] = self._build_indices(*heads)
        indices = self._indices[heads]

        # The query becomes [row * KV head, query head of that KV head, head size].
        query = (query * options.scale).reshape(rows * kv_heads, -1, query.shape[-1])
        scores = query @ _gather(cache.keys, indices.own_entries).mT
        has_prompts = self._widths[0] > 0
        if has_prompts:
            prompt_scores = _multiply_by_prompt(query, _gather(cache.keys, indices.prompt_entries).mT, indices)
            scores = torch.cat([prompt_scores, scores], -1)
        scores = soft_cap(scores.float(), options.softcap).unflatten(0, (-1, kv_heads))
        scores.add_(self._mask(options))

        weights = scores.softmax(-1)
        if options.sinks is not None:
            share_of_real_keys = (scores.logsumexp(-1) - options.sinks.view(kv_heads, -1)).sigmoid()
            weights *= share_of_real_keys[..., None]
        prompt_weights, own_weights = weights.flatten(0, 1).to(query.dtype).split(self._widths, -1)

        # A weighted bag of the pool's entries reads them in place.
        bag_weights = own_weights.reshape(indices.bags.shape)
        output = embedding_bag(indices.bags, cache.values.flatten(0, 1), mode="sum", per_sample_weights=bag_weights)
        if has_prompts:
            from_prompt = _multiply_by_prompt(prompt_weights, _gather(cache.values, indices.prompt_entries), indices)
            output += from_prompt.flatten(0, 1)
        return output.unflatten(0, (rows, -1))

    def _mask(self, options: AttentionOptions) -> Tensor:
        """A mask to add to the scores, which on a CPU is ten times as fast as filling them in."""
        kind = (options.window, options.chunked)
        if kind not in self._masks:
            is_hidden = options.hides(self._query_positions, self._distances)
            self._masks[kind] = torch.where(is_hidden, -torch.inf, 0.0)[:, None, None]
        return self._masks[kind]

    def _build_indices(self, query_heads: int, kv_heads: int) -> _Indices:
        device = self._kv_slots.device
        heads = torch.arange(kv_heads, device=device)
        entries = self._kv_slots[:, None] * kv_heads + heads[:, None]
        prompt_entries, own_entries = entries.split(self._widths, -1)

        # Each prompt has a stack for each KV head, and all stacks are equally high.
        height = int(self._place_in_stack.max()) + 1
        stack_numbers = self._prompt_of_row[:, None] * kv_heads + heads
        unstack = (stack_numbers * height + self._place_in_stack[:, None]).ravel()
        stack = unstack.new_zeros(len(self._a_row_of_prompt) * kv_heads * height)  # An empty place's result is unused.
        stack[unstack] = torch.arange(len(unstack), device=device)
        return _Indices(
            prompt_entries=prompt_entries[self._a_row_of_prompt].flatten(0, 1).contiguous(),
            own_entries=own_entries.flatten(0, 1).contiguous(),
            bags=own_entries.flatten(0, 1).repeat_interleave(query_heads // kv_heads, 0),
            stack=stack,
            unstack=unstack,
        )


def _gather(pool: Tensor, entries: Tensor) -> Tensor:
    """The pool's vectors at `entries`, in the shape [*entries.shape, head size]."""
    vectors = pool.flatten(0, 1).index_select(0, entries.flatten())
    return vectors.view(*entries.shape, pool.shape[-1])


def _multiply_by_prompt(per_row: Tensor, per_prompt: Tensor, indices: _Indices) -> Tensor:
    """Multiply each of [row * KV head, query head, a] by its prompt's matrix in [prompt * KV head, a, b]."""
    stacked = per_row.index_select(0, indices.stack)
    stacked = stacked.unflatten(0, (len(per_prompt), -1)).flatten(1, 2)
    products = (stacked @ per_prompt).flatten(0, 1).unflatten(0, (len(indices.stack), -1))
    return products.index_select(0, indices.unstack)
