"""Run a model a token at a time over a changing set of rows. Every method keeps its logits in the order of the rows."""

from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from verl_lite.engine.kernels import AttentionOptions, Kernel, soft_cap
from verl_lite.engine.segments import Segments

# It depends on the model and on the version of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Decoder(Protocol):
    def admit(self, prompts: list[np.ndarray], copies: list[int]) -> Tensor:
        """Append `copies[i]` rows for each prompt, and return the new rows' first logits."""
        ...

    def step(self, tokens: Tensor) -> Tensor: ...

    def keep(self, rows: list[int]) -> None:
        """Only these rows remain, in this order."""


class SharedPromptDecoder:
    """Keeps a prompt's keys and values once for all its rows. Caches are [slot, KV head, position, head size]."""

    def __init__(self, model: Any, kernel: Kernel, prompts: tuple[int, int], rows: tuple[int, int]) -> None:
        """`prompts` and `rows` are each (how many at most, how long at most)."""
        self._model, self._kernel, self._device = model, kernel, model.get_input_embeddings().weight.device
        self._shapes = (prompts, rows)
        self._caches: dict[int, list[Tensor]] = {}
        self._prompt_lengths = np.zeros(prompts[0], np.int64)
        self._slot_of_row = np.zeros(0, np.int64)
        self._decoded = np.zeros(0, np.int64)

    def admit(self, prompts: list[np.ndarray], copies: list[int]) -> Tensor:
        slots = np.setdiff1d(np.arange(len(self._prompt_lengths)), self._slot_of_row)[: len(prompts)]
        lengths = [len(prompt) for prompt in prompts]
        self._prompt_lengths[slots] = lengths
        self._slot_of_row = np.concatenate([self._slot_of_row, np.repeat(slots, copies)])
        self._decoded = np.concatenate([self._decoded, np.zeros(sum(copies), np.int64)])
        positions = self.tensor(np.concatenate([np.arange(length) for length in lengths]))
        places = (self.tensor(np.repeat(slots, lengths)), slice(None), positions)
        plan = _Prefill(self, self._kernel, Segments(lengths, self._device), places)
        logits = self._run(self.tensor(np.concatenate(prompts)), positions, plan, self.tensor(np.cumsum(lengths) - 1))
        return logits[self.tensor(np.repeat(np.arange(len(prompts)), copies))]

    def step(self, tokens: Tensor) -> Tensor:
        plan = _Step(self, self._slot_of_row, self._prompt_lengths[self._slot_of_row], self._decoded)
        self._decoded = self._decoded + 1
        return self._run(tokens, plan.positions, plan, 0)

    def keep(self, rows: list[int]) -> None:
        moved = np.flatnonzero(np.array(rows, np.int64) != np.arange(len(rows)))
        if len(moved):
            to, source, used = self.tensor(moved), self.tensor(np.array(rows)[moved]), int(self._decoded.max())
            for cache in (cache for caches in self._caches.values() for cache in caches[2:]):
                cache[to, :, :used] = cache[source, :, :used]
        self._slot_of_row, self._decoded = self._slot_of_row[rows], self._decoded[rows]

    def caches(self, layer: int, key: Tensor, value: Tensor) -> list[Tensor]:
        """The prompts' keys and values, then the rows' own."""
        if layer not in self._caches:
            self._caches[layer] = [
                like.new_zeros(slots, like.shape[1], length, like.shape[2])
                for slots, length in self._shapes
                for like in (key, value)
            ]
        return self._caches[layer]

    def tensor(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, dtype=torch.int64, device=self._device)

    def _run(self, tokens: Tensor, positions: Tensor, plan: Any, wanted: Tensor | int) -> Tensor:
        inputs = {"input_ids": tokens[None], "position_ids": positions[None], "attention_plan": plan}
        return self._model(**inputs, use_cache=False, logits_to_keep=wanted).logits[0]


class _Prefill:
    def __init__(self, decoder: SharedPromptDecoder, kernel: Kernel, segments: Segments, places: Any) -> None:
        self._decoder, self._kernel, self._segments, self._places = decoder, kernel, segments, places

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        prompt_keys, prompt_values, _, _ = self._decoder.caches(layer, key, value)
        prompt_keys[self._places], prompt_values[self._places] = key, value
        return self._kernel(query, key, value, self._segments, options)


class _Step:
    """One new token in each row. The rows of a prompt are stacked, so that one product reads its keys for all."""

    def __init__(
        self, decoder: SharedPromptDecoder, slots: np.ndarray, prompt: np.ndarray, decoded: np.ndarray
    ) -> None:
        self._decoder = decoder
        self.positions = decoder.tensor(prompt + decoded)
        self._new = (decoder.tensor(np.arange(len(slots))), slice(None), decoder.tensor(decoded))
        self._slots, self._seats = slots, np.tril(slots[:, None] == slots, -1).sum(1)
        self._stackings: dict[int, tuple[Tensor, Tensor]] = {}
        self._used_slots = int(slots.max()) + 1
        self._spans = (int(prompt.max()), int(decoded.max()) + 1)
        # How far each cached position lies behind the row's new token; negative where the cache holds nothing of it.
        in_prompt, in_own = (decoder.tensor(np.arange(span)) for span in self._spans)
        behind = torch.where(in_prompt < decoder.tensor(prompt)[:, None], self.positions[:, None] - in_prompt, -1)
        self._distance = torch.cat([behind, self._new[2][:, None] - in_own], 1)[:, None, None]
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        caches = self._decoder.caches(layer, key, value)
        caches[2][self._new], caches[3][self._new] = key, value
        prompt_keys, prompt_values = (cache[: self._used_slots, :, : self._spans[0]] for cache in caches[:2])
        own_keys, own_values = (cache[: len(query), :, : self._spans[1]] for cache in caches[2:])

        query = (query * options.scale).unflatten(1, (key.shape[1], -1))
        scores = torch.cat([self._by_prompt(query, prompt_keys.mT), query @ own_keys.mT], -1)
        scores = soft_cap(scores.float(), options.softcap).add_(self._mask(options.window))
        on_prompt, on_own = scores.softmax(-1).to(query.dtype).split(self._spans, -1)
        return (self._by_prompt(on_prompt, prompt_values) + on_own @ own_values).flatten(1, 2)

    def _mask(self, window: int | None) -> Tensor:
        """To be added to the scores, which is ten times as fast on a CPU as filling them in."""
        if window not in self._masks:
            hidden = (self._distance < 0) | (self._distance >= (window or torch.inf))
            self._masks[window] = torch.where(hidden, -torch.inf, 0.0)
        return self._masks[window]

    def _by_prompt(self, per_row: Tensor, per_prompt: Tensor) -> Tensor:
        """[row, KV head, query head, a] times its prompt's [KV head, a, b]."""
        rows, heads, queries, width = per_row.shape
        stack, unstack = self._stacking(heads)
        stacked = per_row.flatten(0, 1).index_select(0, stack).view(self._used_slots, heads, -1, width)
        product = (stacked @ per_prompt).view(len(stack), queries, -1)
        return product.index_select(0, unstack).view(rows, heads, queries, -1)

    def _stacking(self, heads: int) -> tuple[Tensor, Tensor]:
        """Indices from [row, head] to [slot, head, seat] and back. An empty seat repeats row 0, and is never read."""
        if heads not in self._stackings:
            seats = int(self._seats.max()) + 1
            places = ((self._slots[:, None] * heads + np.arange(heads)) * seats + self._seats[:, None]).ravel()
            sources = np.zeros(self._used_slots * heads * seats, np.int64)
            sources[places] = np.arange(len(places))
            self._stackings[heads] = self._decoder.tensor(sources), self._decoder.tensor(places)
        return self._stackings[heads]


class StockDecoder:
    """For a model that cannot be packed: each row alone, with the model's own cache."""

    def __init__(self, model: Any) -> None:
        self._model, self._device = model, model.get_input_embeddings().weight.device
        self._caches: list[dict[str, Any]] = []

    def admit(self, prompts: list[np.ndarray], copies: list[int]) -> Tensor:
        rows = [prompt for prompt, count in zip(prompts, copies, strict=True) for _ in range(count)]
        first = len(self._caches)
        self._caches += [{} for _ in rows]
        return torch.stack([self._run(first + at, torch.tensor(ids).long()) for at, ids in enumerate(rows)])

    def step(self, tokens: Tensor) -> Tensor:
        return torch.stack([self._run(row, token[None]) for row, token in enumerate(tokens)])

    def keep(self, rows: list[int]) -> None:
        self._caches = [self._caches[row] for row in rows]

    def _run(self, row: int, tokens: Tensor) -> Tensor:
        output = self._model(input_ids=tokens[None].to(self._device), use_cache=True, **self._caches[row])
        self._caches[row] = {name: cache for name, cache in output.items() if name in CACHE_NAMES}
        if not self._caches[row]:
            raise NotImplementedError("This model returns no cache, so it needs actor_rollout_ref.rollout.name=vllm")
        return output.logits[0, -1]
