"""What a model has read before it writes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from verl_lite.utils.pictures import Picture

KEY_BYTES_A_TOKEN = 4


@dataclass(frozen=True)
class Media:
    """The tokens from `start` to `stop` of a sequence stand for this picture.

    In a model whose positions have three axes, they lie in a `grid` of so many rows and columns.
    """

    start: int
    stop: int
    picture: Picture
    grid: tuple[int, int] | None = None

    @property
    def shift(self) -> int:
        """What the picture adds to the positions of later tokens. A grid takes up as many as its longer side."""
        return max(self.grid) - (self.stop - self.start) if self.grid else 0

    def moved(self, distance: int) -> "Media":
        return replace(self, start=self.start + distance, stop=self.stop + distance)

    def __reduce__(self) -> tuple[Any, ...]:
        """The picture's bytes are read only as it is sent. The rows of a group share one object, so they go once."""
        return Media, (self.start, self.stop, self.picture.carried(), self.grid)


@dataclass(frozen=True, eq=False)
class Context:
    tokens: np.ndarray
    media: tuple[Media, ...] = ()

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def shift(self) -> int:
        """The position of a token that follows is its index plus this."""
        return sum(item.shift for item in self.media)

    @staticmethod
    def joined(pieces: Sequence["Context"]) -> "Context":
        media = list(pieces[0].media)
        start = len(pieces[0])
        for piece in pieces[1:]:
            media += [item.moved(start) for item in piece.media]
            start += len(piece)
        return Context(np.concatenate([piece.tokens for piece in pieces], dtype=np.int32), tuple(media))

    def followed_by(self, tokens: np.ndarray) -> "Context":
        return Context(np.concatenate([self.tokens, tokens], dtype=np.int32), self.media)

    def key(self) -> bytes:
        """Two contexts can share computation as far as their keys agree. The KV cache and packing both go by this.

        A placeholder is the same token for every picture, so a hash of its content stands in its place.
        """
        words = self.tokens.astype(np.int32, copy=bool(self.media))
        for item in self.media:
            hashed = hashlib.shake_128(item.picture.digest).digest(KEY_BYTES_A_TOKEN * (item.stop - item.start))
            words[item.start : item.stop] = np.frombuffer(hashed, np.int32) | np.int32(-(2**31))  # No id is negative.
        return words.tobytes()
