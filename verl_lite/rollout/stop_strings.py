"""Ends a response at the token that completes a stop string, the same way for every engine."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np

from verl_lite.rollout.interface import Completion, Request, RolloutEngine

TOKENS_BETWEEN_LOOKS = 8


class StopStrings:
    """Steps an engine and looks for each request's stop strings in its response.

    Detokenizing after every token would slow the engine, so a response runs on for a few tokens, which are cut off.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._strings_of: dict[int, tuple[str, ...]] = {}
        self._start_of: dict[int, int] = {}  # For each request, no stop string begins before this token.

    def watch(self, requests: Iterable[Request]) -> None:
        for request in requests:
            if request.sampling.stop_strings:
                self._strings_of[request.id] = request.sampling.stop_strings

    def step(self, engine: RolloutEngine) -> list[Completion]:
        completions = engine.step()
        if not self._strings_of:
            self._start_of.clear()
            return completions
        stopped_ids = [id for id, tokens in engine.drawn_since(self._start_of) if self._has_stopped(id, tokens)]
        if stopped_ids:
            completions = completions + engine.abort(stopped_ids)
        return [self._cut(completion) for completion in completions]

    def forget(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            self._strings_of.pop(request_id, None)
            self._start_of.pop(request_id, None)

    def _has_stopped(self, request_id: int, tokens: np.ndarray) -> bool:
        """`tokens` are those from the request's `_start_of` on."""
        strings = self._strings_of.get(request_id, ())
        # A token has one byte at least, so no stop string spans more tokens than this.
        overlap = max((len(string.encode()) for string in strings), default=0)
        if len(tokens) < overlap + TOKENS_BETWEEN_LOOKS:
            return False
        if self._holds(strings, tokens):
            return True
        self._start_of[request_id] = self._start_of.get(request_id, 0) + len(tokens) - overlap
        return False

    def _cut(self, whole: Completion) -> Completion:
        """The completion up to the token that completes its first stop string, or all of it if it has none."""
        strings = self._strings_of.pop(whole.id, ())
        start = self._start_of.pop(whole.id, 0)
        tokens = whole.tokens
        if not self._holds(strings, tokens[start:]):
            return whole

        def stops_by(end: int) -> bool:
            return self._holds(strings, tokens[start:end])

        end = bisect_left(range(len(tokens) + 1), True, lo=start, key=stops_by)
        columns = {name: values[:end] for name, values in whole.columns.items()}
        return replace(whole, tokens=tokens[:end], columns=columns, finish_reason="stop")

    def _holds(self, strings: tuple[str, ...], tokens: np.ndarray) -> bool:
        text = self._tokenizer.decode(tokens.tolist(), skip_special_tokens=False) if strings else ""
        return any(string in text for string in strings)
