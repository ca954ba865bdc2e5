"""What the rollout leaves for the trainer beside its tokens: each token's experts, and the tokens that were kept.

Both are many times the size of the tokens, so they go from worker to worker in parcels.
"""

import logging
from dataclasses import dataclass
from functools import cache

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.controller.parcel import Parcel
from verl_lite.rollout.interface import KEPT_IDS, Completion

log = logging.getLogger("verl_lite")


@dataclass
class Records:
    """Those of one sequence. `routes` cover all of it, and `kept` has each turn's start in the response.

    Rows that share a prompt share its `prompt_routes`, so that it makes no difference which of them computes it.
    """

    routes: Parcel | None = None
    kept: tuple[tuple[int, Parcel], ...] = ()
    prompt_routes: Parcel | None = None

    @classmethod
    def of(cls, completion: Completion, may_be_replaced: bool) -> "Records | None":
        """A rollout that `may_be_replaced` hands its kept tokens over, since its log-probs are wrong without them."""
        routes = None if completion.routes is None else Parcel(completion.routes)
        ids = completion.columns.get(KEPT_IDS)
        if ids is None:
            return Records(routes) if routes else None
        width = max(1, int((ids >= 0).sum(1).max(initial=0)))
        return Records(routes, ((0, Parcel(ids[:, :width].copy(), may_be_replaced)),))

    def forget_routes(self) -> None:
        """For a turn that the next one has gone on from, whose routes hold these too."""
        self.routes = None

    @classmethod
    def joined(cls, turns: list[tuple[int, "Records"]]) -> "Records | None":
        """From each turn's start and its records. The last turn's routes hold those of the earlier ones."""
        if not turns:
            return None
        kept = tuple((start + at, parcel) for start, records in turns for at, parcel in records.kept)
        return Records(turns[-1][1].routes, kept)


def with_records(batch: Batch, routes: bool = False) -> Batch:
    """Opens the parcels into the column `kept_ids` and, if they are wanted, `routes`."""
    records = list(batch.columns.get("records", ()))
    if not any(records):
        return batch
    records = [one or Records() for one in records]
    if routes:
        of_rows = map(_routes_of, records, batch["prompt_ids"].lengths)
        batch = batch.with_columns(routes=np.fromiter(of_rows, object, len(batch)))
    if any(one.kept for one in records):
        batch = batch.with_columns(kept_ids=_kept_ids(records, batch["response_ids"]))
    return batch


def _routes_of(records: Records, prompt_length: int) -> np.ndarray | None:
    own = _opened(records.routes)
    shared = _opened(records.prompt_routes)
    if own is None or shared is None:
        return own
    return np.concatenate([shared[:prompt_length], own[prompt_length:]])


def _kept_ids(records: list[Records], responses: Ragged) -> Ragged:
    turns = []
    for one, row_start in zip(records, responses.offsets, strict=False):
        turns += [(row_start + start, _opened(parcel)) for start, parcel in one.kept]
    present = [(start, ids) for start, ids in turns if ids is not None]
    kept = np.full((responses.offsets[-1], max((ids.shape[1] for _, ids in present), default=1)), -1, np.int32)
    for start, ids in present:
        kept[start : start + len(ids), : ids.shape[1]] = ids
    return responses.like(kept)


def _opened(parcel: Parcel | None) -> np.ndarray | None:
    array = parcel.open() if parcel else None
    if parcel and array is None:
        _warn_of_the_loss()
    return array


@cache
def _warn_of_the_loss() -> None:
    log.warning("A lost rollout took its routes with it. Its responses are routed by the trainer.")
