"""The host's record of the rows that are decoding, in arrays, so that a step costs no Python for each row."""

import numpy as np

from verl_lite.rollout.hf.decoders import DecodeInputs, DecodeOutputs, Placement
from verl_lite.rollout.pending import Pending

ROW = np.dtype(
    [
        ("last_token", np.int64),
        ("position", np.int64),  # The last token's position.
        ("shift", np.int64),  # What the row's pictures add to its rotary positions.
        ("shared", np.int64),  # How many of the first KV slots other rows may use too.
        ("generated", np.int64),  # How many tokens the row has generated since it took this batch slot.
        ("kv_length", np.int64),  # How many KV slots the row holds.
        ("top_k", np.int64),
        ("kept_width", np.int64),
        ("min_p", np.float32),
        ("temperature", np.float32),
        ("top_p", np.float32),
    ],
    align=True,
)


class BatchSlots:
    """A batch slot is an index into each of these arrays. A row keeps its batch slot until it ends or is preempted."""

    def __init__(self, count: int, context: int) -> None:
        self.free = list(reversed(range(count)))
        self.remaining = np.zeros(count, np.int64)
        self._rows = np.zeros(count, ROW)
        self._stop_tokens = np.full((count, 1), -1, np.int64)
        self._kv_table = np.empty((count, context), np.int32)  # The KV slot of each position.
        self._tokens = np.empty((count, context), np.int32)
        self._log_probs = np.empty((count, context), np.float32)
        self._uniforms = np.empty((count, context), np.float64)

    def occupy(self, pending: Pending, kv_slots: np.ndarray, tokens_to_generate: int) -> int:
        """Returns the request's batch slot. `kv_slots` hold all of its context but the last token."""
        batch_slot = self.free.pop()
        request = pending.request
        sampling = request.sampling

        row = self._rows[batch_slot]  # A record of a structured array is a view.
        row["last_token"] = pending.tokens[-1] if len(pending.tokens) else request.prompt.tokens[-1]
        row["position"] = len(kv_slots)
        row["shift"] = request.prompt.shift
        row["shared"] = len(request.prompt) - 1
        row["generated"] = 0
        row["kv_length"] = len(kv_slots)
        row["top_k"] = sampling.top_k
        row["temperature"] = sampling.temperature
        row["top_p"] = sampling.top_p
        row["min_p"] = sampling.min_p
        row["kept_width"] = sampling.kept_width

        self.remaining[batch_slot] = tokens_to_generate
        self._kv_table[batch_slot, : len(kv_slots)] = kv_slots
        self._set_stop_tokens(batch_slot, sampling.stop_tokens)
        # A request's nth token uses the nth number of its own stream, wherever and whenever it is sampled.
        uniforms = np.random.default_rng(request.seed).random(sampling.max_tokens)
        self._uniforms[batch_slot, : pending.remaining] = uniforms[len(pending.tokens) :]
        return batch_slot

    def vacate(self, batch_slot: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns views of the tokens and log-probs that the row generated here, and of all its KV slots."""
        self.free.append(batch_slot)
        self.remaining[batch_slot] = 0
        generated = self._rows["generated"][batch_slot]
        kv_length = self._rows["kv_length"][batch_slot]
        return (
            self._tokens[batch_slot, :generated],
            self._log_probs[batch_slot, :generated],
            self._kv_table[batch_slot, :kv_length],
        )

    def tokens(self, batch_slot: int) -> np.ndarray:
        generated = self._rows["generated"][batch_slot]
        return self._tokens[batch_slot, :generated]

    def place(self, batch_slots: np.ndarray, counts: np.ndarray, kv_slots: np.ndarray) -> Placement:
        """Give each row its count of `kv_slots`, for its next positions."""
        rows, steps = np.nonzero(np.arange(counts.max()) < counts[:, None])
        positions = self._rows["position"][batch_slots][rows] + steps
        placement = Placement(batch_slots[rows], positions, kv_slots)
        self._kv_table[placement.batch_slots, positions] = kv_slots
        self._rows["kv_length"][batch_slots] += counts
        return placement

    def decode_inputs(self, batch_slots: np.ndarray, burst: int) -> DecodeInputs[np.ndarray]:
        rows = self._rows[batch_slots]
        remaining = self.remaining[batch_slots]
        # A row that ends within the burst repeats its last uniform number, which is then not used.
        steps = np.minimum(np.arange(burst), remaining[:, None] - 1)
        uniforms = self._uniforms[batch_slots[:, None], rows["generated"][:, None] + steps]
        return DecodeInputs(
            batch_slots=batch_slots,
            tokens=rows["last_token"],
            positions=rows["position"],
            shifts=rows["shift"],
            shared=rows["shared"],
            remaining=remaining,
            stop_tokens=self._stop_tokens[batch_slots],
            uniforms=uniforms,
            temperature=rows["temperature"],
            top_k=rows["top_k"],
            top_p=rows["top_p"],
            min_p=rows["min_p"],
            kept_width=rows["kept_width"],
        )

    def record(self, batch_slots: np.ndarray, outputs: DecodeOutputs) -> np.ndarray:
        """Append a burst's tokens to their rows. Returns whether each row ended on a stop token."""
        is_token = outputs.tokens >= 0
        counts = is_token.sum(1)
        if not counts.all():
            raise RuntimeError("A row that has not ended drew no token")

        rows, steps = np.nonzero(is_token)
        columns = self._rows["generated"][batch_slots][rows] + steps
        destinations = (batch_slots[rows], columns)
        self._tokens[destinations] = outputs.tokens[is_token]
        self._log_probs[destinations] = outputs.log_probs[is_token]

        last_steps = (np.arange(len(batch_slots)), counts - 1)
        self._rows["last_token"][batch_slots] = outputs.tokens[last_steps]
        self._rows["generated"][batch_slots] += counts
        self._rows["position"][batch_slots] += counts
        self.remaining[batch_slots] -= counts
        return outputs.stopped[last_steps]

    def drop_unread(self, batch_slot: int) -> np.ndarray:
        """Take back the KV slots of guesses that were wrong, and return them."""
        row = self._rows[batch_slot]
        unread = self._kv_table[batch_slot, row["position"] : row["kv_length"]]
        row["kv_length"] = row["position"]
        return unread

    def _set_stop_tokens(self, batch_slot: int, stop_tokens: tuple[int, ...]) -> None:
        """The array widens to the longest list so far, and shorter lists are padded with -1."""
        missing_columns = len(stop_tokens) - self._stop_tokens.shape[1]
        if missing_columns > 0:
            self._stop_tokens = np.pad(self._stop_tokens, ((0, 0), (0, missing_columns)), constant_values=-1)
        self._stop_tokens[batch_slot] = -1
        self._stop_tokens[batch_slot, : len(stop_tokens)] = stop_tokens
