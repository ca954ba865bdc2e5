"""Decides which requests decode, and in which slots of the KV pool. It runs on the host, the same for any device."""

from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from verl_lite.progress import report_progress
from verl_lite.rollout.decoders import Decoder, Prefill
from verl_lite.rollout.interface import Completion, FinishReason, Request
from verl_lite.rollout.pending import Pending, accept
from verl_lite.rollout.seats import Seats
from verl_lite.rollout.slots import Slots, prefix_key

# A request is admitted only if every row then has room for this many more tokens, or it would soon be preempted.
HEADROOM = 32


class Scheduler:
    """Requests start in their order. When the pool is full, the newest row gives up its slots and is recomputed later.

    A context's last token is always decoded, never prefilled, so a row's first token is drawn like any other.
    """

    def __init__(self, decoder: Decoder, max_rows: int, context: int, prefill_tokens: int) -> None:
        self.unfinished: dict[int, Pending] = {}
        self._decoder, self._context, self._prefill_tokens = decoder, context, prefill_tokens
        self._seats, self._slots, self._version = Seats(max_rows, context), Slots(0), 0
        self._waiting: deque[Pending] = deque()
        self._running: dict[int, Pending] = {}  # By seat, the oldest first.
        self._sharing_a_prompt: Counter[bytes] = Counter()

    def add(self, requests: Sequence[Request]) -> None:
        self._waiting += accept(requests, self.unfinished, self._context)
        self._sharing_a_prompt.update(map(_prompt_key, requests))

    def step(self) -> list[Completion]:
        if not self._slots.capacity:
            raise RuntimeError("The rollout is asleep: load_weights wakes it")
        prefills = self._admit()
        if not self._running:
            return []
        seats, counts = self._make_room_to_decode()
        placed = self._seats.place(seats, counts, self._slots.take(int(counts.sum())))
        expected = self._slots.size + int((self._seats.remaining[seats] - counts).sum())
        self._decoder.reserve(self._slots.size, expected, self._slots.capacity)
        for batch in _batches(prefills, self._prefill_tokens):
            self._decoder.prefill(batch)
            report_progress()
        drawn = self._decoder.decode(self._seats.decode_inputs(seats, self._decoder.burst), placed, int(counts.max()))
        report_progress()
        stopped = self._seats.record(seats, drawn)
        ended = stopped | (self._seats.remaining[seats] == 0)
        return [
            self._finish(self._leave(seat, ended=True), "stop" if stop else "length")
            for seat, stop in zip(seats[ended].tolist(), stopped[ended].tolist(), strict=True)
        ]

    def drawn_since(self, starts: Mapping[int, int]) -> Iterator[tuple[int, np.ndarray]]:
        for seat, pending in self._running.items():
            yield pending.request.id, pending.since(starts.get(pending.request.id, 0), self._seats.tokens(seat))

    def abort(self, ids: Iterable[int]) -> list[Completion]:
        aborted = {one: self.unfinished[one] for one in ids if one in self.unfinished}
        for seat in [seat for seat, pending in self._running.items() if pending.request.id in aborted]:
            self._leave(seat, ended=True)
        self._waiting = deque(pending for pending in self._waiting if pending.request.id not in aborted)
        return [self._finish(pending, "abort") for pending in aborted.values()]

    def pause(self) -> None:
        """Send every row back to the queue, and forget what the pool holds."""
        while self._running:
            self._preempt_newest()
        self._slots = Slots(0)

    def resume(self, capacity: int, version: int) -> None:
        """The pool holds one whole context whatever `capacity` says, so the oldest request can always end."""
        self._slots, self._version = Slots(max(capacity, self._context)), version

    def _admit(self) -> list[Prefill]:
        prefills: list[Prefill] = []
        ahead = max(HEADROOM, self._decoder.burst)
        headroom = int(np.minimum(self._seats.remaining, ahead).sum())
        while self._waiting and self._seats.free:
            pending = self._waiting[0]
            context, headroom = pending.context, headroom + min(pending.remaining, ahead)
            cached = self._slots.reuse(context[:-1])
            missing = len(context) - 1 - len(cached)
            if not self._slots.make_room(missing + headroom):
                self._slots.release(cached)
                break
            slots = np.concatenate([cached, self._slots.take(missing)]) if missing else cached
            self._slots.remember(_prompt_key(pending.request), slots[: len(pending.request.prompt) - 1])
            seat = self._seats.occupy(self._waiting.popleft(), slots)
            self._running[seat] = pending
            prefills.append(Prefill(seat, context[:-1], slots, len(cached)))
        return prefills

    def _make_room_to_decode(self) -> tuple[np.ndarray, np.ndarray]:
        """The seats that decode, and how many tokens each may draw. `_admit` left room, so no new row is preempted."""
        while True:
            seats = np.fromiter(self._running, np.int64)
            counts = np.minimum(self._seats.remaining[seats], self._decoder.burst)
            if self._slots.make_room(int(counts.sum())):
                return seats, counts
            self._preempt_newest()

    def _preempt_newest(self) -> None:
        self._waiting.appendleft(self._leave(next(reversed(self._running)), ended=False))

    def _leave(self, seat: int, ended: bool) -> Pending:
        pending = self._running.pop(seat)
        tokens, log_probs, slots = self._seats.vacate(seat)
        pending.extend(tokens, log_probs, self._version)
        if ended and pending.request.keep_cache:
            computed = pending.context[:-1]
            self._slots.remember(prefix_key(computed), slots[: len(computed)])
        self._slots.release(slots)
        return pending

    def _finish(self, pending: Pending, reason: FinishReason) -> Completion:
        request, key = pending.request, _prompt_key(pending.request)
        del self.unfinished[request.id]
        self._sharing_a_prompt[key] -= 1
        if not self._sharing_a_prompt[key]:
            del self._sharing_a_prompt[key]
            self._slots.forget(key)
        return pending.completion(reason)


def _prompt_key(request: Request) -> bytes:
    return prefix_key(request.prompt[:-1])


def _batches(prefills: list[Prefill], most_tokens: int) -> list[list[Prefill]]:
    """They stay in order, since a later one may read what an earlier one computes."""
    batches: list[list[Prefill]] = []
    room = 0
    for prefill in prefills:
        # The cached tokens count too, because attention gathers a copy of their keys.
        tokens = len(prefill.tokens) if prefill.cached < len(prefill.tokens) else 0
        if not batches or tokens > max(room, 0):
            batches.append([])
            room = most_tokens
        batches[-1].append(prefill)
        room -= tokens
    return batches
