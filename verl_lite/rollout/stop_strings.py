"""Ends a response at the token that completes a stop string, the same way for every engine."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from verl_lite.rollout.interface import Completion, RolloutEngine

TOKENS_BETWEEN_LOOKS = 8


class StopStrings:
    """Decoding after every token would slow the engine, so it runs on for a few, and those are cut off again."""

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        self._strings, self._tokenizer = strings, tokenizer
        self._overlap = max(len(string.encode()) for string in strings)  # A token has one byte at least.
        self._start_of: dict[int, int] = {}  # For each request, no stop string begins before this token.

    def step(self, engine: RolloutEngine) -> list[Completion]:
        done, found = engine.step(), []
        for id, tokens in engine.drawn_since(self._start_of):
            if len(tokens) >= self._overlap + TOKENS_BETWEEN_LOOKS:
                if self._holds_one(tokens):
                    found.append(id)
                else:
                    self._start_of[id] = self._start_of.get(id, 0) + len(tokens) - self._overlap
        return [self._cut(completion) for completion in done + (engine.abort(found) if found else [])]

    def forget(self, ids: Iterable[int]) -> None:
        for id in ids:
            self._start_of.pop(id, None)

    def _cut(self, whole: Completion) -> Completion:
        start, tokens = self._start_of.pop(whole.id, 0), whole.tokens
        if not self._holds_one(tokens[start:]):
            return whole
        end = bisect_left(range(len(tokens) + 1), True, lo=start, key=lambda end: self._holds_one(tokens[start:end]))
        return Completion(whole.id, tokens[:end], whole.log_probs[:end], whole.versions[:end], "stop")

    def _holds_one(self, tokens: np.ndarray) -> bool:
        text = self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False)
        return any(string in text for string in self._strings)
