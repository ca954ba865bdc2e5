"""Finds the tokens that the sequences of a batch have in common, so that a forward pass computes them once."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from verl_lite.batch.batch import Batch, media_of
from verl_lite.batch.context import Context

# A branch costs attention a call or a tile of its own, which fewer shared tokens than this do not pay for.
WORTH_A_BRANCH = 16


class Branch(NamedTuple):
    """The tokens from `start` to `stop`, which all these `rows` have. `parent` is the index of the branch before."""

    rows: list[int]
    start: int
    stop: int
    parent: int | None


def branches_of(batch: Batch) -> list[Branch]:
    """The tree of the rows' sequences, depth first: all that goes on from a branch follows it directly.

    The sequences `p q a b`, `p q a c` and `p q x` have the branches `p q`, `a`, `b`, `c` and `x`, if each is worth it.
    """
    keys = sequence_keys(batch)
    order, shared = in_tree_order(keys)
    prompt_lengths = batch["prompt_ids"].lengths[order]
    branches: list[Branch] = []
    waiting: list[tuple[range, int, int | None]] = [(range(len(order)), 0, None)] if order else []
    while waiting:
        places, start, parent = waiting.pop()
        rows = order[places.start : places.stop]
        is_a_leaf = len(rows) == 1
        stop = len(keys[rows[0]]) if is_a_leaf else min(shared[places.start + 1 : places.stop])
        ends_a_prompt = any(start < prompt_lengths[place] <= stop for place in places)
        if stop > start and (is_a_leaf or ends_a_prompt or stop - start >= WORTH_A_BRANCH):
            branches.append(Branch(rows, start, stop, parent))
            start = stop
            parent = len(branches) - 1
        if not is_a_leaf:
            children = split_at_first_fork(shared[places.start : places.stop])
            waiting += reversed([(places[child], start, parent) for child in children])
    return branches


def split_at_first_fork(shared: list[int]) -> list[slice]:
    """The subtrees of two or more rows in tree order, given how many tokens each shares with the one before it."""
    least = min(shared[1:])
    forks = [place for place in range(1, len(shared)) if shared[place] == least]
    return [slice(start, stop) for start, stop in pairwise([0, *forks, len(shared)])]


def in_tree_order(keys: list[np.ndarray]) -> tuple[list[int], list[int]]:
    """The keys' indices in sorted order, and how many tokens each of those shares with the one before it."""
    order = sorted(range(len(keys)), key=lambda row: keys[row].tobytes())
    return order, [0, *(common_length(keys[one], keys[other]) for one, other in pairwise(order))]


def sequence_keys(batch: Batch) -> list[np.ndarray]:
    """A number for each token that a row feeds to the model. Rows compute the same as far as their numbers agree.

    Equal tokens are not enough: so must be their pictures, their rotary frequencies and the experts that they replay.
    """
    keys = []
    for row, media in enumerate(media_of(batch)):
        tokens = np.concatenate([batch["prompt_ids"][row], batch["response_ids"][row][:-1]])
        key = np.frombuffer(Context(tokens, media).key(), np.int32).astype(np.int64)
        if "rope_kind" in batch:
            key += int(batch["rope_kind"][row]) << 32
        routes = batch["routes"][row] if "routes" in batch else None
        if routes is not None:
            hashes = _hashed(routes[: len(key)])
            # A picture's first token stands for all its routes, so that no branch ends inside it.
            for item in media:
                if item.start < len(hashes):
                    hashes[item.start] = _hashed(hashes[None, item.start : item.stop])[0]
            key[: len(hashes)] ^= hashes
        keys.append(key)
    return keys


def _hashed(per_token: np.ndarray) -> np.ndarray:
    values = per_token.reshape(len(per_token), -1).astype(np.int64) + 1
    return values @ np.random.default_rng(0).integers(2**63, size=values.shape[1])


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    length = min(len(one), len(other))
    differs = one[:length] != other[:length]
    return int(differs.argmax()) if differs.any() else length
