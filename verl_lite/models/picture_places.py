"""Where the pictures stand in a model's input, and which positions their tokens have."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from verl_lite.batch import Media


class Stretch(NamedTuple):
    """`length` tokens of a sequence that has these `media`, from its index `start` on."""

    media: tuple[Media, ...]
    start: int
    length: int

    @property
    def own_media(self) -> list[Media]:
        return [item for item in self.media if self.start <= item.start < self.start + self.length]


@dataclass(frozen=True)
class PlacedPictures:
    """The pictures of one forward pass. `media` count in `tokens`, of which this rank runs the slice `mine`.

    `positions` is [axis, token], for a model whose positions have three axes.
    """

    tokens: np.ndarray
    media: list[Media]
    positions: np.ndarray | None
    mine: range


def place_pictures(tokens: np.ndarray, stretches: list[Stretch], mine: range | None = None) -> PlacedPictures | None:
    """The stretches, end to end, are the flattened `tokens`. None where no sequence has a picture."""
    if not any(stretch.media for stretch in stretches):
        return None
    media = []
    at = 0
    for stretch in stretches:
        media += [item.moved(at - stretch.start) for item in stretch.own_media]
        at += stretch.length
    positions = None
    if any(item.grid for stretch in stretches for item in stretch.media):
        positions = np.concatenate(list(map(_positions_on_three_axes, stretches)), axis=1)
    return PlacedPictures(tokens.ravel(), media, positions, mine or range(at))


def _positions_on_three_axes(stretch: Stretch) -> np.ndarray:
    """Text has one position on all axes. A picture's tokens add their row and column to that of its first.

    Two tokens, a picture of 2 x 2 and one more token have 0 1 2 2 2 2 4, 0 1 2 2 3 3 4 and 0 1 2 3 2 3 4.
    """
    indices = np.arange(stretch.start, stretch.start + stretch.length)
    positions = np.tile(indices, (3, 1))
    for item in stretch.media:
        positions[:, indices >= item.stop] += item.shift
    for item in stretch.own_media:
        assert item.grid
        place = slice(item.start - stretch.start, item.stop - stretch.start)
        positions[:, place] = positions[0, place.start] + np.indices((1, *item.grid)).reshape(3, -1)
    return positions
