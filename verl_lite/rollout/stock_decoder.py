"""The decoder for a model that cannot be packed. Its rows decode in cohorts, and it has no use for slots."""

from typing import Any

import numpy as np
import torch

from verl_lite.progress import report_progress
from verl_lite.rollout.cohort import Cohort, try_cohorts
from verl_lite.rollout.decoders import DecodeInputs, Drawn, Placement, Prefill, as_tensors
from verl_lite.rollout.sampling import candidates_for, sample


class StockDecoder:
    """A cohort cannot take in new rows, so they start one of their own, and each step runs every cohort."""

    burst = 1

    def __init__(self, model: Any, context: int, prefill_tokens: int) -> None:
        self.abilities = try_cohorts(model, context)
        self._model, self._prefill_tokens = model, prefill_tokens
        self._contexts: dict[int, list[int]] = {}  # By seat.
        self._cohorts: list[tuple[list[int], Cohort]] = []  # Each with the seats of its rows.
        self._new: set[int] = set()

    def reserve(self, needed: int, expected: int, capacity: int) -> None:
        pass

    def prefill(self, rows: list[Prefill]) -> None:
        """They are read in `decode`, which has their last tokens too."""
        self._contexts |= {row.seat: row.tokens.tolist() for row in rows}
        self._new |= {row.seat for row in rows}

    def decode(self, inputs: DecodeInputs[np.ndarray], placed: Placement, steps: int) -> Drawn:
        seats = inputs.seats.tolist()
        for seat, token in zip(seats, inputs.tokens.tolist(), strict=True):
            self._contexts[seat].append(token)
        self._keep(set(seats) - self._new)
        starting, self._new = [seat for seat in seats if seat in self._new], set()
        # Reading a small cohort again with the new rows keeps the cohorts few where rows arrive one by one.
        while self._cohorts and len(self._cohorts[-1][0]) <= len(starting):
            if len(self._split(self._cohorts[-1][0] + starting)) > 1:
                break
            starting += self._cohorts.pop()[0]
        for members, cohort in self._cohorts:
            cohort.extend(np.array([self._contexts[seat][-1] for seat in members]))
        for members in self._split(starting):
            self._cohorts.append((members, Cohort(self._model, [np.array(self._contexts[one]) for one in members])))
            report_progress()
        places = {seat: place for place, seat in enumerate(seat for members, _ in self._cohorts for seat in members)}
        logits = torch.cat([cohort.logits for _, cohort in self._cohorts])[[places[seat] for seat in seats]]
        rows, candidates = as_tensors(inputs, logits.device), candidates_for(inputs.top_k, inputs.top_p)
        drawn = sample(logits, rows.uniforms[:, 0], rows.temperature, rows.top_k, rows.top_p, candidates)
        tokens, log_probs = (column.cpu().numpy()[:, None] for column in drawn)
        return Drawn(tokens, log_probs, (tokens == inputs.stop_tokens).any(1, keepdims=True))

    def release(self) -> None:
        self._contexts, self._cohorts, self._new = {}, [], set()

    def _keep(self, seats: set[int]) -> None:
        remaining = []
        for members, cohort in self._cohorts:
            if rows := [row for row, seat in enumerate(members) if seat in seats]:
                cohort.keep(rows)
                remaining.append(([members[row] for row in rows], cohort))
        self._cohorts = remaining

    def _split(self, seats: list[int]) -> list[list[int]]:
        """Cohorts of similar lengths, whose distinct contexts fit in one forward pass."""
        cohorts: list[list[int]] = []
        longest = distinct = 0
        previous: list[int] = []
        for seat in sorted(seats, key=lambda one: (-len(self._contexts[one]), self._contexts[one])):
            context = self._contexts[seat]
            distinct += context != previous
            fits = context == previous or distinct * longest <= self._prefill_tokens
            if not (cohorts and self.abilities.batches and fits and (self.abilities.pads or len(context) == longest)):
                cohorts.append([])
                longest, distinct = len(context), 1
            cohorts[-1].append(seat)
            previous = context
        return cohorts
