"""Cuts a batch over ranks and into micro-batches. A prefix is computed once for the rows that stay together."""

import heapq
from dataclasses import dataclass, replace

from verl_lite.batch.batch import Batch
from verl_lite.batch.prefix_tree import in_tree_order, sequence_keys, split_at_first_fork

Rows = list[int]
# Splitting groups repeats their prompts, so it has to pay by more than this.
WORTH_SPLITTING = 0.98


@dataclass(frozen=True)
class Costs:
    """Tokens for each row: those that it shares with the row before it in its group, and its own."""

    own: list[int]
    shared: list[int]
    groups: list[Rows]

    @classmethod
    def of(cls, batch: Batch) -> "Costs":
        own = batch["response_ids"].lengths.tolist() if "response_ids" in batch else [1] * len(batch)
        shared = batch["prompt_ids"].lengths.tolist() if "prompt_ids" in batch else [0] * len(batch)
        has_trees = all(name in batch for name in ("group", "prefix", "prompt_ids"))
        costs = cls(own, shared, rows_by(batch, "group" if has_trees else "prefix"))
        for group in costs.groups if has_trees else ():
            # The tokens are read only where the rows share something other than one prompt.
            if any(name in batch and len(set(batch[name][group])) > 1 for name in ("prefix", "rope_kind")):
                costs._sort_as_a_tree(group, batch)
        return costs

    def tokens(self, piece: Rows) -> int:
        """The tokens that a forward pass computes for these rows, which are adjacent in their group."""
        return self.shared[piece[0]] + sum([self.own[row] for row in piece])

    def _sort_as_a_tree(self, group: Rows, batch: Batch) -> None:
        order, shared = in_tree_order(sequence_keys(batch.take(group)))
        group[:] = [group[place] for place in order]
        for row, count in zip(group, shared, strict=True):
            self.own[row] += self.shared[row] - count
            self.shared[row] = count


def rows_by(batch: Batch, column: str) -> list[Rows]:
    """The rows with each value of the column, in order of first appearance. Without it, each row stands alone."""
    groups: dict[int, Rows] = {}
    for row, group in enumerate(batch[column].tolist() if column in batch else range(len(batch))):
        groups.setdefault(group, []).append(row)
    return list(groups.values())


def balance(batch: Batch, ranks: int, backlog: list[int] | None = None) -> list[Rows]:
    """Each rank's rows, so that the busiest has few tokens, counting its `backlog`. Some ranks may get none."""
    costs = Costs.of(batch)
    backlog = backlog or [0] * ranks
    piece_size = max(map(len, costs.groups), default=1)
    best_load, best = _deal(costs, piece_size, backlog)
    even_load = (sum(map(costs.tokens, costs.groups)) + sum(backlog)) / ranks
    while piece_size > 1 and even_load < best_load * WORTH_SPLITTING:
        piece_size = (piece_size + 1) // 2
        load, dealt = _deal(costs, piece_size, backlog)
        if load < best_load * WORTH_SPLITTING:
            best_load = load
            best = dealt
    return [sorted(rows) for rows in best]


def _deal(costs: Costs, piece_size: int, backlog: list[int]) -> tuple[int, list[Rows]]:
    """Give the largest remaining piece to the least busy rank."""
    pieces = [group[at : at + piece_size] for group in costs.groups for at in range(0, len(group), piece_size)]
    loads = sorted((load, rank) for rank, load in enumerate(backlog))
    dealt: list[Rows] = [[] for _ in backlog]
    for piece in sorted(pieces, key=costs.tokens, reverse=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + costs.tokens(piece), rank))
        dealt[rank] += piece
    return max(loads)[0], dealt


def micro_batches(batch: Batch, max_rows: int | None, max_tokens: int | None, least_cost: int = 0) -> list[Rows]:
    """Few micro-batches within the limit that is set. The rows of a group are adjacent in each.

    A row counts as at least `least_cost` tokens of its own.
    """
    costs = Costs.of(batch)
    costs = replace(costs, own=[max(tokens, least_cost) for tokens in costs.own])
    if max_rows is not None:
        rows = [row for group in costs.groups for row in group]
        return [rows[at : at + max_rows] for at in range(0, len(rows), max_rows)]
    assert max_tokens is not None
    pieces = [piece for group in costs.groups for piece in _pieces_within(costs, group, max_tokens)]
    packed: list[Rows] = []
    room: list[int] = []
    for piece in sorted(pieces, key=costs.tokens, reverse=True):
        tokens = costs.tokens(piece)
        place = next((index for index, left in enumerate(room) if tokens <= left), len(room))
        if place == len(room):
            packed.append([])
            room.append(max_tokens)
        packed[place] += piece
        room[place] -= tokens
    return packed


def _pieces_within(costs: Costs, group: Rows, max_tokens: int) -> list[Rows]:
    """A cut repeats what its two sides share, so a subtree that fits is never cut."""
    pieces: list[Rows] = []
    subtrees = [group]
    while subtrees:
        rows = subtrees.pop()
        if len(rows) > 1 and costs.tokens(rows) > max_tokens:
            children = split_at_first_fork([costs.shared[row] for row in rows])
            subtrees += reversed([rows[child] for child in children])
        elif pieces and costs.tokens(pieces[-1] + rows) <= max_tokens:
            pieces[-1] += rows
        else:
            pieces.append(list(rows))
    return pieces


def padded_micro_batches(batch: Batch, max_rows: int | None, max_tokens: int | None) -> list[Rows]:
    """Rows of similar lengths. Padding counts against the limit, and is never more than half of a row."""
    lengths = (batch["prompt_ids"].lengths + batch["response_ids"].lengths).tolist()
    cut: list[Rows] = []
    room = 0
    longest = 0
    for row in sorted(range(len(batch)), key=lambda row: -lengths[row]):
        if room <= 0 or 2 * lengths[row] < longest:
            longest = lengths[row]
            room = min(max_rows or len(batch), max_tokens // longest if max_tokens else len(batch))
            cut.append([])
        cut[-1].append(row)
        room -= 1
    return cut


def pad_to_count(micro: list[Rows], count: int) -> list[Rows]:
    """Exactly `count` micro-batches, as every rank must run: halve the largest, then add empty fillers."""
    micro = list(micro)
    while len(micro) < count:
        largest = max(micro, key=len, default=[])
        if len(largest) < 2:
            return micro + [[] for _ in range(count - len(micro))]
        micro.remove(largest)
        micro += [largest[: len(largest) // 2], largest[len(largest) // 2 :]]
    return micro
