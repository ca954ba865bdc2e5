"""Decides which requests decode, and in which slots of the KV pool. This host code is the same for any device."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from verl_lite.models.rope import LengthRule
from verl_lite.rollout.hf.batch_slots import BatchSlots
from verl_lite.rollout.hf.decoders import LIKELIEST_IDS, LIKELIEST_LOG_PROBS, ROUTES, Decoder, Prefill
from verl_lite.rollout.hf.drafting import FEW_ROWS, Draft, Drafter, decode_with_guesses
from verl_lite.rollout.hf.kv_slots import KVSlots, prefix_key
from verl_lite.rollout.hf.slot_records import SlotRecords
from verl_lite.rollout.interface import Completion, FinishReason, Request
from verl_lite.rollout.pending import Pending, accept
from verl_lite.rollout.truncation import Likeliest
from verl_lite.utils.progress import report_progress

# A request is admitted only if every row then has room for this many more tokens, or it would soon be preempted.
HEADROOM = 32
NO_TOKENS = np.empty(0, np.int64)


class Scheduler:
    """Continuous batching, in which requests start in their order.

    When the pool is full, the newest row gives up its KV slots and is recomputed later.
    A context's last token is always decoded, never prefilled, so a row's first token is sampled like any other.
    """

    def __init__(
        self, decoder: Decoder, max_rows: int, context: int, prefill_tokens: int, rope: LengthRule | None = None
    ) -> None:
        self.drafter: Drafter | None = None
        self.prefilled_tokens = 0
        self.unfinished: dict[int, Pending] = {}
        self._decoder = decoder
        self._context = context
        self._prefill_tokens = prefill_tokens
        self._rope = rope
        self._version = 0
        self._batch_slots = BatchSlots(max_rows, context)
        self._kv_slots = KVSlots(capacity=0)
        self._records = SlotRecords()
        self._waiting: deque[Pending] = deque()
        self._running: dict[int, Pending] = {}  # The key is the batch slot, and the oldest row comes first.
        self._requests_per_prompt: Counter[bytes] = Counter()

    def add(self, requests: Sequence[Request]) -> None:
        self._waiting.extend(accept(requests, self.unfinished, self._context))
        for request in requests:
            self._requests_per_prompt[self._prompt_key(request)] += 1

    def step(self) -> list[Completion]:
        """Admit and prefill what fits, decode one burst, and return the requests that ended."""
        if self._kv_slots.capacity == 0:
            raise RuntimeError("The rollout is asleep: load_weights wakes it")
        prefills = self._admit()
        if not self._running:
            return []

        batch_slots, counts = self._make_room_to_decode()
        drafts = self._drafts()
        guesses = [draft.tokens[: draft.worth_trying] if draft else NO_TOKENS for draft in drafts]
        has_guesses = any(map(len, guesses))
        if has_guesses:
            counts = counts + [len(guess) for guess in guesses]
        new_kv_slots = self._kv_slots.take(int(counts.sum()))
        placement = self._batch_slots.place(batch_slots, counts, new_kv_slots)
        tokens_after_burst = int((self._batch_slots.remaining[batch_slots] - counts).sum())
        needed = self._kv_slots.size
        self._decoder.reserve(needed, needed + tokens_after_burst, self._kv_slots.capacity)

        for batch in _prefill_batches(prefills, self._prefill_tokens):
            records = self._decoder.prefill(batch)
            self._records.write(np.concatenate([row.kv_slots[row.cached :] for row in batch]), records)
            self.prefilled_tokens += sum(len(row.tokens) - row.cached for row in batch)
            report_progress()

        steps = int(counts.max())
        inputs = self._batch_slots.decode_inputs(batch_slots, max(steps, self._decoder.burst))
        if has_guesses:
            outputs = decode_with_guesses(self._decoder, inputs, placement, guesses)
        else:
            outputs = self._decoder.decode(inputs, placement, steps)
        report_progress()
        has_a_slot = np.arange(counts.max()) < counts[:, None]
        self._records.write(placement.kv_slots, {name: one[has_a_slot] for name, one in outputs.records.items()})
        stopped = self._batch_slots.record(batch_slots, outputs)
        for batch_slot, draft, drawn in zip(batch_slots, drafts, outputs.tokens, strict=False):
            if draft and self.drafter:
                self.drafter.learn(draft, drawn[drawn >= 0])
                self._kv_slots.release(self._batch_slots.drop_unread(batch_slot))
        return self._retire_ended_rows(batch_slots, stopped)

    def drawn_since(self, starts: Mapping[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        for batch_slot, pending in self._running.items():
            request_id = pending.request.id
            start = starts.get(request_id, 0)
            yield request_id, pending.since(start, self._batch_slots.tokens(batch_slot))

    def abort(self, ids: Iterable[int]) -> list[Completion]:
        aborted = {request_id: self.unfinished[request_id] for request_id in ids if request_id in self.unfinished}
        for batch_slot, pending in list(self._running.items()):
            if pending.request.id in aborted:
                self._vacate(batch_slot, ended=True)
        self._waiting = deque(pending for pending in self._waiting if pending.request.id not in aborted)
        return [self._finish(pending, "abort") for pending in aborted.values()]

    def pause(self) -> None:
        """Send every row back to the queue, and forget what the pool holds."""
        while self._running:
            self._preempt_newest()
        self._kv_slots = KVSlots(capacity=0)
        self._records = SlotRecords()

    def resume(self, capacity: int, version: int) -> None:
        """The pool holds one whole context whatever `capacity` says, so the oldest request can always end."""
        self._kv_slots = KVSlots(max(capacity, self._context))
        self._version = version
        if self.drafter:
            self.drafter.start_learning()

    def _admit(self) -> list[Prefill]:
        """Start waiting requests, in their order, until one does not fit."""
        prefills: list[Prefill] = []
        starting: dict[bytes, Prefill] = {}
        lookahead = max(HEADROOM, self._decoder.burst)
        headroom = int(np.minimum(self._batch_slots.remaining, lookahead).sum())
        while self._waiting and self._batch_slots.free:
            pending = self._waiting[0]
            headroom += min(pending.remaining, lookahead)
            prefill = self._try_to_start(pending, headroom, starting)
            if prefill is None:
                break
            self._waiting.popleft()
            prefills.append(prefill)
        return prefills

    def _try_to_start(self, pending: Pending, headroom: int, starting: dict[bytes, Prefill]) -> Prefill | None:
        """Give the request its slots, unless fewer than `headroom` KV slots would then be free.

        A recurrent state is not kept for any prefix, so such a row shares only with a twin that is `starting` too.
        """
        request = pending.request
        context = pending.context
        rope_kind = self._rope_kind(request, len(context))
        key = prefix_key(context, rope_kind)
        twin = starting.get(key)
        cached = self._kv_slots.share(twin.kv_slots) if twin else self._kv_slots.reuse(key)
        missing = len(context) - 1 - len(cached)
        if not self._kv_slots.make_room(missing + headroom):
            self._kv_slots.release(cached)
            return None

        kv_slots = cached
        if missing:
            kv_slots = np.concatenate([cached, self._kv_slots.take(missing)])
        prompt_length = len(request.prompt)
        if rope_kind == self._rope_kind(request, prompt_length) and not self._decoder.has_states:
            self._kv_slots.remember(self._prompt_key(request), kv_slots[: prompt_length - 1])

        batch_slot = self._batch_slots.occupy(pending, kv_slots, self._tokens_until_rope_changes(pending))
        self._running[batch_slot] = pending
        prefill = Prefill(batch_slot, context.tokens[:-1], kv_slots, len(cached), prompt_length, context.media)
        if twin:
            return prefill._replace(twin=twin.batch_slot)
        if self._decoder.has_states:
            starting[key] = prefill
        return prefill

    def _make_room_to_decode(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the batch slots that decode, and how many tokens each may generate.

        `_admit` left room, so no new row is preempted.
        """
        while True:
            batch_slots = np.fromiter(self._running, np.int64)
            counts = np.minimum(self._batch_slots.remaining[batch_slots], self._decoder.burst)
            if self._kv_slots.make_room(int(counts.sum())):
                return batch_slots, counts
            self._preempt_newest()

    def _drafts(self) -> list[Draft | None]:
        """An entry for each running row, or none at all. No row waits or is preempted for the sake of a guess."""
        rows = len(self._running)
        if not self.drafter or rows > FEW_ROWS or self._waiting:
            return []
        drafts = []
        for batch_slot, pending in self._running.items():
            context = np.concatenate([pending.context.tokens, self._batch_slots.tokens(batch_slot)])
            remaining = int(self._batch_slots.remaining[batch_slot])
            drafts.append(self.drafter.propose(self._prompt_key(pending.request), context, remaining, rows))
        needed = rows + sum(draft.worth_trying for draft in drafts if draft)
        return drafts if self._kv_slots.make_room(needed) else []

    def _retire_ended_rows(self, batch_slots: np.ndarray, stopped: np.ndarray) -> list[Completion]:
        ended = stopped | (self._batch_slots.remaining[batch_slots] == 0)
        completions = []
        for batch_slot, has_stopped in zip(batch_slots[ended].tolist(), stopped[ended].tolist(), strict=True):
            pending = self._vacate(batch_slot, ended=True)
            if has_stopped:
                completions.append(self._finish(pending, "stop"))
            elif pending.remaining == 0:
                completions.append(self._finish(pending, "length"))
            else:
                # The row's rotary frequencies change here, so its keys are computed again.
                self._waiting.appendleft(pending)
        return completions

    def _preempt_newest(self) -> None:
        newest = next(reversed(self._running))
        pending = self._vacate(newest, ended=False)
        self._waiting.appendleft(pending)

    def _vacate(self, batch_slot: int, ended: bool) -> Pending:
        """Free a row's slots, and return its request with the tokens that it has generated."""
        pending = self._running.pop(batch_slot)
        tokens, log_probs, kv_slots = self._batch_slots.vacate(batch_slot)
        sampling = pending.request.sampling
        # Each token was drawn where the one before it was read.
        first = len(pending.request.prompt) + len(pending.tokens) - 1
        drawn_at = kv_slots[first : first + len(tokens)]
        pending.extend(tokens, log_probs, self._version, self._likeliest(drawn_at) if sampling.kept_width else None)
        if ended and sampling.wants_routes:
            pending.routes = self._records.read(ROUTES, kv_slots[: first + len(tokens)])
        if ended and pending.request.keep_cache and not self._decoder.has_states:
            context = pending.context
            computed = len(context) - 1
            rope_kind = self._rope_kind(pending.request, computed)
            self._kv_slots.remember(prefix_key(context, rope_kind), kv_slots[:computed])
        self._kv_slots.release(kv_slots)
        return pending

    def _likeliest(self, kv_slots: np.ndarray) -> Likeliest | None:
        ids = self._records.read(LIKELIEST_IDS, kv_slots)
        log_probs = self._records.read(LIKELIEST_LOG_PROBS, kv_slots)
        return None if ids is None or log_probs is None else Likeliest(ids, log_probs)

    def _finish(self, pending: Pending, reason: FinishReason) -> Completion:
        """A prompt stays cached until the last request that has it finishes."""
        del self.unfinished[pending.request.id]
        key = self._prompt_key(pending.request)
        self._requests_per_prompt[key] -= 1
        if self._requests_per_prompt[key] == 0:
            del self._requests_per_prompt[key]
            self._kv_slots.forget(key)
            if self.drafter:
                self.drafter.forget(key)
        elif self.drafter:
            self.drafter.remember(key, pending.tokens)
        return pending.completion(reason)

    def _prompt_key(self, request: Request) -> bytes:
        rope_kind = self._rope_kind(request, len(request.prompt))
        return prefix_key(request.prompt, rope_kind)

    def _rope_kind(self, request: Request, length: int) -> int:
        if self._rope is None:
            return 0
        if self._rope.is_dynamic:
            # A prompt's keys keep the frequencies with which they were first computed.
            return self._rope.kind(len(request.prompt))
        return self._rope.kind(length)

    def _tokens_until_rope_changes(self, pending: Pending) -> int:
        """How many tokens the request may generate before it ends, or `longrope` switches its frequencies."""
        if self._rope is None or self._rope.is_dynamic:
            return pending.remaining
        length = len(pending.context)
        if length > self._rope.threshold:
            return pending.remaining
        return min(pending.remaining, self._rope.threshold + 1 - length)


def _prefill_batches(prefills: list[Prefill], max_tokens: int) -> list[list[Prefill]]:
    """The prefills stay in order, since a later one may read what an earlier one computes."""
    batches: list[list[Prefill]] = []
    room = 0
    for prefill in prefills:
        # The cached tokens count too, because attention gathers a copy of their keys.
        tokens = len(prefill.tokens) if prefill.has_new_tokens else 0
        if not batches or tokens > max(room, 0):
            batches.append([])
            room = max_tokens
        batches[-1].append(prefill)
        room -= tokens
    return batches
