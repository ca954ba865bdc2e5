"""Turns a step's groups into the `Batch` that the workers train on."""

from dataclasses import replace

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.batch.batch import media_column
from verl_lite.controller.parcel import Parcel
from verl_lite.episodes.episode import Group, TokenSequence
from verl_lite.rollout.interface import VERSIONS

# A forward pass needs only these columns.
MODEL_INPUTS = ("group", "prefix", "prompt_ids", "response_ids", "loss_mask", "media", "records")


def collate(groups: list[Group]) -> Batch:
    """A row for each sequence, with all of the rollout's per-token columns. Three columns say what belongs together.

    `episode`: the row's place in `episodes_of(groups)`. Its rows are adjacent, and share a score and a loss weight.
    `group`: the row's prompt, which decides the baseline and the mini-batch.
    `prefix`: rows of a group with the same context, and so with the same routes for it.
    """
    sequences: list[TokenSequence] = []
    numbers: list[tuple[int, int, int]] = []
    prefixes: dict[tuple[int, bytes, int | None], int] = {}
    episode_number = 0
    for group_number, group in enumerate(groups):
        for episode in group.episodes:
            for sequence in episode.sequences:
                key = (group_number, sequence.context.key(), _version_of_routes(sequence))
                prefix = prefixes.setdefault(key, len(prefixes))
                sequences.append(sequence)
                numbers.append((episode_number, group_number, prefix))
            episode_number += 1

    columns = dict(zip(("episode", "group", "prefix"), np.array(numbers).T.copy(), strict=True))
    from_rollout = {name: Ragged.from_rows(one.columns[name] for one in sequences) for name in sequences[0].columns}
    return Batch(
        {
            **columns,
            **from_rollout,
            "prompt_ids": Ragged.from_rows((one.context.tokens for one in sequences), np.int32),
            "response_ids": Ragged.from_rows((one.tokens for one in sequences), np.int32),
            "media": media_column([one.all_media for one in sequences]),
            "records": _records_column(sequences, columns["prefix"]),
            "loss_mask": Ragged.from_rows((one.loss_mask for one in sequences), bool),
            "tokens": np.array([one.sampled_tokens for one in sequences]),
        }
    )


def _version_of_routes(sequence: TokenSequence) -> int | None:
    """A rollout that runs ahead may end a group's rows under different weights, which route the prompt differently."""
    if sequence.records and sequence.records.routes:
        return int(sequence.columns[VERSIONS].max(initial=0))
    return None


def _records_column(sequences: list[TokenSequence], prefixes: np.ndarray) -> np.ndarray:
    column = np.full(len(sequences), None)
    first_routes: dict[int, Parcel | None] = {}
    for row, sequence in enumerate(sequences):
        if sequence.records:
            shared = first_routes.setdefault(prefixes[row], sequence.records.routes)
            column[row] = replace(sequence.records, prompt_routes=shared)
    return column


def keep_episodes(batch: Batch, is_kept: np.ndarray) -> Batch:
    """The rows of the episodes for which `is_kept` is true, which are numbered from 0 again."""
    batch = batch.take(np.flatnonzero(is_kept[batch["episode"]]))
    new_numbers = np.cumsum(is_kept) - 1
    return batch.with_columns(episode=new_numbers[batch["episode"]])


def sum_by_episode(batch: Batch, per_row: np.ndarray) -> np.ndarray:
    """A number for each episode that has rows in this batch, in their order."""
    return np.add.reduceat(per_row, np.flatnonzero(np.diff(batch["episode"], prepend=-1)))


def for_each_row(batch: Batch, per_episode: np.ndarray) -> np.ndarray:
    """The reverse of `sum_by_episode`: each row gets its episode's number."""
    return per_episode[np.unique(batch["episode"], return_inverse=True)[1]]
