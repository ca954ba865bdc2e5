"""Guesses a row's next tokens from text that it may be repeating, so that one decode step can draw several.

A guess only saves time. It is kept where the position's own random number draws that very token.
"""

from collections import defaultdict, deque
from typing import NamedTuple

import numpy as np

from verl_lite.rollout.hf.decoders import DecodeInputs, DecodeOutputs, Decoder, Placement

# With more rows than this, a step is busy with its products, and a guess costs as much as a token.
FEW_ROWS = 8
# A row's last so many tokens are looked for, the longest first.
MATCH_LENGTHS = (16, 8, 5, 3, 2, 1)
# A guess adds about 4% to a step, and a right one saves its row's share of a step. So it pays when its chance is above
# the first of these, plus the second for each row.
LEAST_CHANCE = 0.05
CHANCE_A_ROW = 0.05
RECENT_GUESSES = 200
# Each guess searches all of a prompt's remembered responses, and one prompt may be in flight for a whole run.
REMEMBERED_RESPONSES = 32


class Draft(NamedTuple):
    """The tokens that followed an earlier match of this length. Only the first `worth_trying` are computed."""

    tokens: np.ndarray
    match_length: int
    worth_trying: int


class Drafter:
    """Learns how often a match of each length goes on. A guess that was not worth trying teaches that for free."""

    def __init__(self, most_tokens: int) -> None:
        self._most_tokens = most_tokens
        self.tried = 0
        self.accepted = 0
        self.start_learning()

    def start_learning(self) -> None:
        """Guesses change a step's rounding. So that a resume rounds alike, nothing learned outlasts the weights."""
        self._responses: dict[bytes, deque[str]] = defaultdict(lambda: deque(maxlen=REMEMBERED_RESPONSES))
        self._right = dict.fromkeys(MATCH_LENGTHS, 0.0)
        self._guessed = dict.fromkeys(MATCH_LENGTHS, 2.0)

    def remember(self, prompt_key: bytes, response: np.ndarray) -> None:
        self._responses[prompt_key].append(_as_text(response))

    def forget(self, prompt_key: bytes) -> None:
        self._responses.pop(prompt_key, None)

    def propose(self, prompt_key: bytes, context: np.ndarray, remaining: int, rows: int) -> Draft | None:
        """For a row that may generate `remaining` more tokens, in a step of so many `rows`."""
        own = _as_text(context)
        texts = [own, *self._responses.get(prompt_key, ())]
        for length in MATCH_LENGTHS:
            for text in texts if length < len(own) else ():
                start = text.rfind(own[-length:], 0, len(text) - 1)
                if start >= 0:
                    tokens = np.array(list(map(ord, text[start + length :][: self._most_tokens])))
                    return Draft(tokens, length, self._worth_trying(length, min(len(tokens), remaining - 1), rows))
        return None

    def learn(self, draft: Draft, drawn: np.ndarray) -> None:
        self.tried += draft.worth_trying
        self.accepted += len(drawn) - 1
        for step, (guess, token) in enumerate(zip(draft.tokens, drawn, strict=False)):
            length = _rounded_down(draft.match_length + step)
            kept = 1 - 1 / RECENT_GUESSES
            self._right[length] = self._right[length] * kept + (guess == token)
            self._guessed[length] = self._guessed[length] * kept + 1

    def _worth_trying(self, match_length: int, most: int, rows: int) -> int:
        """Each guess that is right makes the match one longer."""
        chance = 1.0
        for step in range(most):
            length = _rounded_down(match_length + step)
            chance *= self._right[length] / self._guessed[length]
            if chance < LEAST_CHANCE + CHANCE_A_ROW * rows:
                return step
        return most


def decode_with_guesses(
    decoder: Decoder, inputs: DecodeInputs[np.ndarray], placement: Placement, guesses: list[np.ndarray]
) -> DecodeOutputs:
    """One step in which each guess is a row of its own, one position further. It reads as a burst of steps."""
    counts = np.array([1 + len(guess) for guess in guesses])
    is_computed = np.arange(counts.max()) < counts[:, None]
    rows, steps = np.nonzero(is_computed)
    guessed = np.full(is_computed.shape, -1)
    for row, guess in enumerate(guesses):
        guessed[row, : len(guess)] = guess

    spread = DecodeInputs(*(column[rows] for column in inputs))._replace(
        tokens=np.where(steps == 0, inputs.tokens[rows], guessed[rows, steps - 1]),
        positions=inputs.positions[rows] + steps,
        uniforms=inputs.uniforms[rows, steps, None],
    )
    outputs = decoder.decode(spread, placement, steps=1)

    def by_step(values: np.ndarray) -> np.ndarray:
        gathered = np.zeros((*is_computed.shape, *values.shape[2:]), values.dtype)
        gathered[is_computed] = values[:, 0]
        return gathered

    tokens = by_step(outputs.tokens)
    stopped = by_step(outputs.stopped)
    # A step counts if every step before it drew the token that it was given.
    goes_on = np.logical_and.accumulate((tokens == guessed) & ~stopped, axis=1)
    tokens[:, 1:][~goes_on[:, :-1]] = -1
    records = {name: by_step(values) for name, values in outputs.records.items()}
    return DecodeOutputs(tokens, by_step(outputs.log_probs), stopped, records)


def _rounded_down(length: int) -> int:
    return next(known for known in MATCH_LENGTHS if known <= length)


def _as_text(tokens: np.ndarray) -> str:
    """A character for each token, because Python searches text quickly."""
    return tokens.astype("<u4").tobytes().decode("utf-32-le", "surrogatepass")
