"""The host's record of the rows that are decoding, in arrays, so that a step costs no Python for each row."""

import numpy as np

from verl_lite.rollout.decoders import DecodeInputs, Drawn, Placement
from verl_lite.rollout.pending import Pending

ROW = np.dtype(
    [(name, np.int64) for name in ("token", "position", "shared", "drawn", "slots", "top_k")]
    + [("temperature", np.float32), ("top_p", np.float32)],
    align=True,
)


class Seats:
    """A row keeps its seat until it ends or is preempted. The seat is its line in the table from positions to slots."""

    def __init__(self, count: int, context: int) -> None:
        self.free = list(reversed(range(count)))
        self.remaining = np.zeros(count, np.int64)
        self._rows, self._stop_tokens = np.zeros(count, ROW), np.full((count, 1), -1, np.int64)
        self._table, self._tokens = np.empty((count, context), np.int32), np.empty((count, context), np.int32)
        self._log_probs, self._uniforms = np.empty((count, context), np.float32), np.empty((count, context))

    def occupy(self, pending: Pending, slots: np.ndarray) -> int:
        """`slots` hold all of the context but its last token."""
        seat, request, sampling = self.free.pop(), pending.request, pending.request.sampling
        last, shared = (pending.tokens if len(pending.tokens) else request.prompt)[-1], len(request.prompt) - 1
        self._rows[seat] = last, len(slots), shared, 0, len(slots), sampling.top_k, sampling.temperature, sampling.top_p
        self.remaining[seat] = pending.remaining
        self._table[seat, : len(slots)] = slots
        # A request's nth token uses the nth number of its own stream, wherever and whenever it is drawn.
        uniforms = np.random.default_rng(request.seed).random(sampling.max_tokens)
        self._uniforms[seat, : pending.remaining] = uniforms[len(pending.tokens) :]
        if (short := len(sampling.stop_tokens) - self._stop_tokens.shape[1]) > 0:
            self._stop_tokens = np.pad(self._stop_tokens, ((0, 0), (0, short)), constant_values=-1)
        self._stop_tokens[seat] = -1
        self._stop_tokens[seat, : len(sampling.stop_tokens)] = sampling.stop_tokens
        return seat

    def vacate(self, seat: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Views of the tokens and log-probs that were drawn in this seat, and of all its slots."""
        self.free.append(seat)
        self.remaining[seat] = 0
        drawn, slots = self._rows["drawn"][seat], self._rows["slots"][seat]
        return self._tokens[seat, :drawn], self._log_probs[seat, :drawn], self._table[seat, :slots]

    def tokens(self, seat: int) -> np.ndarray:
        return self._tokens[seat, : self._rows["drawn"][seat]]

    def place(self, seats: np.ndarray, counts: np.ndarray, slots: np.ndarray) -> Placement:
        """Give each seat its count of `slots`, for its next positions."""
        rows, steps = np.nonzero(np.arange(counts.max()) < counts[:, None])
        placed = Placement(seats[rows], self._rows["position"][seats][rows] + steps, slots)
        self._table[placed.seats, placed.positions] = slots
        self._rows["slots"][seats] += counts
        return placed

    def decode_inputs(self, seats: np.ndarray, burst: int) -> DecodeInputs[np.ndarray]:
        rows, remaining = self._rows[seats], self.remaining[seats]
        columns = rows["drawn"][:, None] + np.minimum(np.arange(burst), remaining[:, None] - 1)
        return DecodeInputs(
            seats=seats,
            tokens=rows["token"],
            positions=rows["position"],
            shared=rows["shared"],
            remaining=remaining,
            stop_tokens=self._stop_tokens[seats],
            uniforms=self._uniforms[seats[:, None], columns],
            temperature=rows["temperature"],
            top_k=rows["top_k"],
            top_p=rows["top_p"],
        )

    def record(self, seats: np.ndarray, drawn: Drawn) -> np.ndarray:
        """Returns whether each row ended on a stop token."""
        present = drawn.tokens >= 0
        (rows, steps), counts = np.nonzero(present), present.sum(1)
        if not counts.all():
            raise RuntimeError("A row that has not ended drew no token")
        places = seats[rows], self._rows["drawn"][seats][rows] + steps
        self._tokens[places], self._log_probs[places] = drawn.tokens[present], drawn.log_probs[present]
        last = np.arange(len(seats)), counts - 1
        self._rows["token"][seats] = drawn.tokens[last]
        self._rows["drawn"][seats] += counts
        self._rows["position"][seats] += counts
        self.remaining[seats] -= counts
        return drawn.stopped[last]
