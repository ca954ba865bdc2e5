"""The decoder for a model that cannot be packed. Its rows decode in static batches, with no use for KV slots."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from verl_lite.batch import Context, Media
from verl_lite.rollout.hf.decoders import DecodeInputs, DecodeOutputs, Placement, Prefill, as_tensors
from verl_lite.rollout.hf.sampling import candidates_for, likeliest, sample
from verl_lite.rollout.hf.static_batch import StaticBatch, UncachedBatch
from verl_lite.rollout.hf.stock_trials import find_abilities
from verl_lite.utils.progress import report_progress


class _RunningBatch(NamedTuple):
    batch_slots: list[int]
    batch: StaticBatch | UncachedBatch


class StockDecoder:
    """A static batch cannot take in new rows, so new rows start a batch of their own. Each step runs every batch."""

    burst = 1
    has_states = False  # It reads each whole context itself, whatever is cached.

    def __init__(self, model: Any, context: int, prefill_tokens: int) -> None:
        self.abilities = find_abilities(model, context)
        self._model = model
        self._prefill_tokens = prefill_tokens
        self._contexts: dict[int, list[int]] = {}  # The key is the batch slot.
        self._media: dict[int, tuple[Media, ...]] = {}
        self._running: list[_RunningBatch] = []
        self._new_slots: set[int] = set()

    def reserve(self, needed: int, expected: int, capacity: int) -> None:
        pass

    def prefill(self, rows: list[Prefill]) -> dict[str, np.ndarray]:
        """The model reads these rows in `decode`, which has their last tokens too."""
        for row in rows:
            self._contexts[row.batch_slot] = row.tokens.tolist()
            self._media[row.batch_slot] = row.media
            self._new_slots.add(row.batch_slot)
        return {}

    def decode(self, inputs: DecodeInputs[np.ndarray], placement: Placement, steps: int) -> DecodeOutputs:
        batch_slots = inputs.batch_slots.tolist()
        for batch_slot, token in zip(batch_slots, inputs.tokens.tolist(), strict=True):
            self._contexts[batch_slot].append(token)
        self._keep_only(set(batch_slots) - self._new_slots)
        starting = [batch_slot for batch_slot in batch_slots if batch_slot in self._new_slots]
        self._new_slots = set()
        starting = self._absorb_small_batches(starting)

        for members, batch in self._running:
            last_tokens = [self._contexts[batch_slot][-1] for batch_slot in members]
            batch.extend(np.array(last_tokens))
        for members in self._split(starting):
            self._start_batch(members)
        return _sample_outputs(self._logits_of(batch_slots), inputs)

    def release(self) -> None:
        self._contexts = {}
        self._media = {}
        self._running = []
        self._new_slots = set()

    def _keep_only(self, batch_slots: set[int]) -> None:
        still_running = []
        for members, batch in self._running:
            rows = [row for row, batch_slot in enumerate(members) if batch_slot in batch_slots]
            if rows:
                batch.keep(rows)
                still_running.append(_RunningBatch([members[row] for row in rows], batch))
        self._running = still_running

    def _absorb_small_batches(self, starting: list[int]) -> list[int]:
        """Reading a small batch again with the new rows keeps the batches few where rows arrive one by one."""
        while self._running:
            newest = self._running[-1].batch_slots
            if len(newest) > len(starting) or len(self._split(newest + starting)) > 1:
                break
            self._running.pop()
            starting = starting + newest
        return starting

    def _start_batch(self, batch_slots: list[int]) -> None:
        batch_class = StaticBatch if self.abilities.caches else UncachedBatch
        contexts = list(map(self._context_of, batch_slots))
        self._running.append(_RunningBatch(batch_slots, batch_class(self._model, contexts)))
        report_progress()

    def _context_of(self, batch_slot: int) -> Context:
        return Context(np.array(self._contexts[batch_slot]), self._media[batch_slot])

    def _logits_of(self, batch_slots: list[int]) -> Tensor:
        order = [batch_slot for running in self._running for batch_slot in running.batch_slots]
        row_of = {batch_slot: row for row, batch_slot in enumerate(order)}
        logits = torch.cat([running.batch.logits for running in self._running])
        return logits[[row_of[batch_slot] for batch_slot in batch_slots]]

    def _split(self, batch_slots: list[int]) -> list[list[int]]:
        """Batches of similar lengths, whose distinct contexts fit in one forward pass."""

        keys = {batch_slot: self._context_of(batch_slot).key() for batch_slot in batch_slots}

        def longest_first(batch_slot: int) -> tuple[int, bytes]:
            return -len(keys[batch_slot]), keys[batch_slot]

        batches: list[list[int]] = []
        longest = 0
        distinct_contexts = 0
        previous = b""
        for batch_slot in sorted(batch_slots, key=longest_first):
            context = self._contexts[batch_slot]
            is_repeat = keys[batch_slot] == previous
            if not is_repeat:
                distinct_contexts += 1
            fits = is_repeat or distinct_contexts * longest <= self._prefill_tokens
            may_share = self.abilities.batches and (self.abilities.pads or len(context) == longest)
            if batches and fits and may_share:
                batches[-1].append(batch_slot)
            else:
                batches.append([batch_slot])
                longest = len(context)
                distinct_contexts = 1
            previous = keys[batch_slot]
        return batches


def _sample_outputs(logits: Tensor, inputs: DecodeInputs[np.ndarray]) -> DecodeOutputs:
    rows = as_tensors(inputs, logits.device)
    candidates = candidates_for(inputs.top_k, inputs.top_p, inputs.min_p)
    uniforms = rows.uniforms[:, 0]
    sampled, log_probs = sample(logits, uniforms, rows.temperature, rows.top_k, rows.top_p, candidates, rows.min_p)
    kept_width = int(inputs.kept_width.max())
    on_device = likeliest(logits, rows.temperature, kept_width) if kept_width else {}
    records = {name: values.cpu().numpy()[:, None] for name, values in on_device.items()}
    tokens = sampled.cpu().numpy()[:, None]
    stopped = (tokens == inputs.stop_tokens).any(1, keepdims=True)
    return DecodeOutputs(tokens, log_probs.cpu().numpy()[:, None], stopped, records)
