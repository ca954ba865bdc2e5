"""The mean, spread and range of per-token values, in a form that several ranks can add up."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Moments(NamedTuple):
    """`squares` is the sum of the squared distances from the mean."""

    tokens: float = 0.0
    mean: float = 0.0
    squares: float = 0.0
    min: float = np.inf
    max: float = -np.inf

    @classmethod
    def of(cls, values: np.ndarray, repeats: np.ndarray | None = None) -> "Moments":
        """With `repeats`, each value stands for that many tokens."""
        if not len(values):
            return cls()
        if repeats is None:
            tokens = len(values)
            mean = float(values.mean(dtype=np.float64))
            centred = values - mean
            squares = np.einsum("i,i", centred, centred, dtype=np.float64)
        else:
            tokens = repeats.sum()
            mean = float(np.average(values.astype(np.float64), weights=repeats))
            squares = np.square(values.astype(np.float64) - mean) @ repeats
        return cls(float(tokens), mean, float(squares), float(values.min()), float(values.max()))

    @classmethod
    def merge(cls, parts: Sequence["Moments"]) -> "Moments":
        tokens = sum(part.tokens for part in parts)
        mean = sum(part.mean * part.tokens for part in parts) / tokens
        squares = sum(part.squares + part.tokens * (part.mean - mean) ** 2 for part in parts)
        return cls(tokens, mean, squares, min(part.min for part in parts), max(part.max for part in parts))

    @property
    def variance(self) -> float:
        return self.squares / self.tokens
