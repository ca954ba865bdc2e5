"""Discounted sums along each row, with no Python loop over tokens."""

import numpy as np

from verl_lite.batch import Ragged
from verl_lite.config.plan import ceil_div

# This many positions are summed in one matrix product.
BLOCK = 64
# The arithmetic on this many rows stays in the cache.
ROWS_AT_ONCE = 128


def discounted_sums(column: Ragged, discount: float) -> Ragged:
    """y[t] = x[t] + discount * y[t + 1] in each row."""
    sums = column.like(np.empty_like(column.values))
    for start in range(0, len(column), ROWS_AT_ONCE):
        some = slice(start, start + ROWS_AT_ONCE)
        for row, padded in zip(sums.rows[some], _padded_sums(column.rows[some], discount), strict=True):
            row[:] = padded[: len(row)]
    return sums


def _padded_sums(rows: list[np.ndarray], discount: float) -> np.ndarray:
    dtype = rows[0].dtype
    width = ceil_div(max(map(len, rows)), BLOCK) * BLOCK
    padded = np.zeros((len(rows), width), dtype)
    for line, row in zip(padded, rows, strict=True):
        line[: len(row)] = row

    # First each block is summed by itself, and then each takes over the sum at the start of the next.
    steps = np.arange(BLOCK)
    within_a_block = np.tril(discount ** np.abs(steps[:, None] - steps)).astype(dtype)
    blocks = (padded.reshape(-1, BLOCK) @ within_a_block).reshape(len(rows), -1, BLOCK)
    from_the_next = (discount ** (BLOCK - steps)).astype(dtype)
    for block in reversed(range(blocks.shape[1] - 1)):
        blocks[:, block] += blocks[:, block + 1, :1] * from_the_next
    return blocks.reshape(padded.shape)
