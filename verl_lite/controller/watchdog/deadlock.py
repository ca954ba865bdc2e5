"""Proofs that ranks disagree on their collectives. None of them waits for a timeout.

Each holds for logs read at different moments, because a log only ever grows.
"""

from typing import NamedTuple

from verl_lite.controller.watchdog.observations import Collective, Group, RankView
from verl_lite.errors import name_ranks


class Disagreement(NamedTuple):
    rank: int | None
    message: str


def groups_in_use(ranks: list[RankView]) -> list[Group]:
    return list(dict.fromkeys(group for view in ranks for group in view.process.collectives.recent))


def find_mismatch(ranks: list[RankView]) -> Disagreement | None:
    """Two members made different collectives with the same number."""
    for group in groups_in_use(ranks):
        by_number: dict[int, dict[int, Collective]] = {}
        for rank in group.ranks:
            for collective in ranks[rank].process.collectives.recent.get(group, ()):
                by_number.setdefault(collective.number, {})[rank] = collective
        for number, made in sorted(by_number.items()):
            if len({collective.digest for collective in made.values()}) > 1:
                when = "at" if len({collective.signature for collective in made.values()}) > 1 else "before"
                headline = f"The group of {name_ranks(list(group.ranks))} disagrees {when} its collective {number}:"
                calls = {rank: f"{one.signature} at {one.site}" for rank, one in made.items()}
                return Disagreement(_odd_one_out(made), _listing(headline, calls))
    return None


def find_early_return(ranks: list[RankView]) -> Disagreement | None:
    """A member has finished its call, and another has issued a collective that it never will."""
    for group in groups_in_use(ranks):
        issued = {rank: ranks[rank].process.collectives.issued(group) for rank in group.ranks}
        most = max(issued.values())
        # A thread that outlives the call may yet issue what its counterpart on another rank has.
        issuers = {ranks[rank].process.collectives.recent[group][-1].thread for rank in issued if issued[rank] == most}
        returned = [ranks[rank] for rank in group.ranks if not ranks[rank].running and issued[rank] < most]
        short = [view.rank for view in returned if issuers.isdisjoint(view.process.collectives.threads)]
        if short:
            states = {rank: _position(ranks[rank], group) for rank in group.ranks}
            headline = f"{name_ranks(short).capitalize()} returned without a collective that others issued:"
            return Disagreement(short[0], _listing(headline, states))
    return None


def find_cycle(ranks: list[RankView]) -> Disagreement | None:
    """Ranks are blocked in different groups, and each waits for one of the others."""
    awaited = {view.rank: waits_for(view, ranks) for view in ranks}
    stuck = {rank for rank, others in awaited.items() if others}
    while True:  # A rank that waits for no stuck rank may yet go on, and so may the ranks that wait for it.
        still_stuck = {rank for rank in stuck if awaited[rank] & stuck}
        if still_stuck == stuck:
            break
        stuck = still_stuck
    if not stuck:
        return None
    states = {}
    for rank in sorted(stuck):
        group = ranks[rank].process.collectives.blocked_in
        if group:
            states[rank] = f"{_position(ranks[rank], group)}, waiting for {name_ranks(list(awaited[rank]))}"
    return Disagreement(None, _listing("Ranks wait for each other in different groups:", states))


def waits_for(view: RankView, ranks: list[RankView]) -> set[int]:
    """The members that have not reached the collective in which this rank is blocked."""
    log = view.process.collectives
    group = log.blocked_in
    if not view.running or group is None:
        return set()
    return {rank for rank in group.ranks if ranks[rank].process.collectives.issued(group) < log.issued(group)}


def _position(view: RankView, group: Group) -> str:
    recent = view.process.collectives.recent.get(group)
    if not recent:
        return "has issued no collective" if view.running else "returned with no collective"
    verb = "reached" if view.running else "returned after"
    return f"{verb} collective {recent[-1].number}, {recent[-1].signature} at {recent[-1].site}"


def _odd_one_out(made: dict[int, Collective]) -> int | None:
    digests = [collective.digest for collective in made.values()]
    alone = [rank for rank, collective in made.items() if digests.count(collective.digest) == 1]
    return alone[0] if len(alone) == 1 else None


def _listing(headline: str, states: dict[int, str]) -> str:
    ranks_by_state: dict[str, list[int]] = {}
    for rank, state in states.items():
        ranks_by_state.setdefault(state, []).append(rank)
    return "\n".join([headline, *(f"  {name_ranks(ranks)}: {state}" for state, ranks in ranks_by_state.items())])
