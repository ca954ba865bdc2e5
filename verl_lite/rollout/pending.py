"""The requests that an engine has accepted and not yet returned."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from verl_lite.rollout.interface import Completion, FinishReason, Request


class Pending:
    """A request, with the tokens that it drew before it was last interrupted."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens, self.versions, self.log_probs = np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, "f4")

    @property
    def context(self) -> np.ndarray:
        return np.concatenate([self.request.prompt, self.tokens], dtype=np.int32)

    @property
    def remaining(self) -> int:
        return self.request.sampling.max_tokens - len(self.tokens)

    def since(self, start: int, newer: Sequence[int] | np.ndarray) -> np.ndarray:
        """Its tokens from `start` on, with the `newer` ones that the engine still holds."""
        return np.concatenate([self.tokens[start:], np.asarray(newer[max(0, start - len(self.tokens)) :], np.int32)])

    def extend(self, tokens: ArrayLike, log_probs: ArrayLike, version: int) -> None:
        self.tokens = np.concatenate([self.tokens, np.asarray(tokens, np.int32)])
        self.log_probs = np.concatenate([self.log_probs, np.asarray(log_probs, np.float32)])
        self.versions = np.concatenate([self.versions, np.full(len(self.tokens) - len(self.versions), version, "i4")])

    def completion(self, reason: FinishReason) -> Completion:
        return Completion(self.request.id, self.tokens, self.log_probs, self.versions, reason)


def accept(requests: Sequence[Request], unfinished: dict[int, Pending], context: int) -> list[Pending]:
    """Enter all of them in `unfinished`, or raise and enter none."""
    new: dict[int, Pending] = {}
    for request in requests:
        lengths = len(request.prompt), request.sampling.max_tokens
        if request.id in unfinished or request.id in new:
            raise ValueError(f"There is already a request with the id {request.id}")
        if min(lengths) < 1 or sum(lengths) > context:
            raise ValueError(
                f"Request {request.id} has {lengths[0]} prompt tokens and asks for {lengths[1]} more. "
                f"Each must be at least 1, and their sum at most {context}"
            )
        new[request.id] = Pending(request)
    unfinished.update(new)
    return list(new.values())
