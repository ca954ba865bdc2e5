"""The requests that an engine has accepted and not yet returned."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from verl_lite.batch import Context
from verl_lite.rollout.interface import LOG_PROBS, VERSIONS, Completion, FinishReason, Request
from verl_lite.rollout.truncation import Likeliest, truncated_columns


class Pending:
    """A request, with the tokens that it drew before it was last interrupted, and their columns."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.tokens = np.empty(0, np.int32)
        self.columns = {LOG_PROBS: np.empty(0, np.float32), VERSIONS: np.empty(0, np.int32)}
        self.routes: np.ndarray | None = None

    @property
    def context(self) -> Context:
        return self.request.prompt.followed_by(self.tokens)

    @property
    def remaining(self) -> int:
        return self.request.sampling.max_tokens - len(self.tokens)

    def since(self, start: int, newer: Sequence[int] | np.ndarray) -> np.ndarray:
        """The tokens from `start` on, with the `newer` ones that the engine still holds."""
        start_in_newer = max(0, start - len(self.tokens))
        newer = np.asarray(newer[start_in_newer:], np.int32)
        return np.concatenate([self.tokens[start:], newer])

    def extend(
        self,
        tokens: ArrayLike,
        log_probs: ArrayLike,
        version: int,
        likeliest: Likeliest | None = None,
        **other_columns: np.ndarray,
    ) -> None:
        """Each of the `other_columns` has an entry for each new token, and a loss can ask for it by that name.

        A request with a `kept_width` needs the `likeliest` tokens of each place.
        """
        tokens = np.asarray(tokens, np.int32)
        if not len(tokens):
            return
        self.tokens = np.concatenate([self.tokens, tokens])
        columns = {
            LOG_PROBS: np.asarray(log_probs, np.float32),
            VERSIONS: np.full(len(tokens), version, np.int32),
            **other_columns,
        }
        if likeliest:
            columns |= truncated_columns(tokens, columns[LOG_PROBS], likeliest, self.request.sampling)
        for name, values in columns.items():
            earlier = self.columns.get(name, values[:0])
            self.columns[name] = np.concatenate([earlier, values])

    def completion(self, reason: FinishReason) -> Completion:
        return Completion(self.request.id, self.tokens, self.columns, reason, self.routes)


def accept(requests: Sequence[Request], unfinished: dict[int, Pending], context: int) -> list[Pending]:
    """Enter all of the requests in `unfinished`, or raise and enter none."""
    new: dict[int, Pending] = {}
    for request in requests:
        if request.id in unfinished or request.id in new:
            raise ValueError(f"There is already a request with the id {request.id}")
        given = len(request.prompt)
        wanted = request.sampling.max_tokens
        if min(given, wanted) < 1 or given + wanted > context:
            raise ValueError(
                f"Request {request.id} has {given} prompt tokens and asks for {wanted} more. "
                f"Each must be at least 1, and their sum at most {context}"
            )
        new[request.id] = Pending(request)
    unfinished.update(new)
    return list(new.values())
