"""Reduces a metric's values to the few points that a chart can show."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from verl_lite.report.series import Series

MOST_POINTS = 160
SMOOTH_FROM_POINTS = 60


class Curve(NamedTuple):
    """`low` and `high` are the lowest and the highest seed's line. For a single run they are its raw extremes."""

    steps: np.ndarray
    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray
    not_finite: np.ndarray  # The steps near which some value was not finite.


def curve_of(seeds: Sequence[Series]) -> Curve:
    """Each point is the mean of the seeds that have a value there, so a seed that ended early does not end the line."""
    steps = np.unique(np.concatenate([series.steps for series in seeds]))
    count = min(len(steps), MOST_POINTS)
    bin_of_step = np.arange(len(steps)) * count // max(len(steps), 1)
    centres = np.bincount(bin_of_step, steps, count) / np.bincount(bin_of_step, minlength=count)
    lines, broken = np.full((len(seeds), count), np.nan), np.zeros(count, bool)
    low, high = np.full((2, count), np.nan)
    for line, series in zip(lines, seeds, strict=True):
        bins, finite = bin_of_step[np.searchsorted(steps, series.steps)], np.isfinite(series.values)
        broken[bins[~finite]] = True
        bins, values = bins[finite], series.values[finite]
        sizes = np.bincount(bins, minlength=count)
        line[sizes > 0] = _smoothed(np.bincount(bins, values, count)[sizes > 0] / sizes[sizes > 0])
        np.fmin.at(low, bins, values)
        np.fmax.at(high, bins, values)
    if len(seeds) > 1:
        low, high = np.fmin.reduce(lines), np.fmax.reduce(lines)
    known = np.isfinite(lines).any(axis=0)
    return Curve(centres[known], np.nanmean(lines[:, known], axis=0), low[known], high[known], centres[broken])


def _smoothed(values: np.ndarray) -> np.ndarray:
    if len(values) < SMOOTH_FROM_POINTS:
        return values
    window = np.ones(len(values) // 30 | 1)
    return np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
