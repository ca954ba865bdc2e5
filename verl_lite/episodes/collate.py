"""Turns groups of trajectories into the columns of a `Batch`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.episodes.trajectory import Group, Score, Trajectory


def collate(groups: list[Group]) -> Batch:
    """A row for each trajectory. Three columns say what belongs together, and each has one reader.

    `group` is for the advantages' baseline, `prefix` for computing a context once, and `position` for mini-batches.
    """
    rows = [(number, trajectory) for number, group in enumerate(groups) for trajectory in group.trajectories]
    trajectories, numbers = [one for _, one in rows], np.array([number for number, _ in rows])
    prefixes: dict[tuple[int, bytes], int] = {}
    shared = [prefixes.setdefault((number, one.prompt.ids.tobytes()), len(prefixes)) for number, one in rows]
    return Batch(
        {
            "group": numbers,
            "prefix": np.array(shared),
            "position": numbers,
            "trajectory": _objects(trajectories),
            "prompt": _objects([one.prompt for one in trajectories]),
            "prompt_ids": Ragged.from_rows((one.prompt.ids for one in trajectories), np.int32),
            "response_ids": Ragged.from_rows((one.tokens for one in trajectories), np.int32),
            "loss_mask": Ragged.from_rows((one.loss_mask for one in trajectories), bool),
            "rollout_log_probs": Ragged.from_rows((one.log_probs for one in trajectories), np.float32),
            "oldest_version": np.array([one.versions[0] for one in trajectories]),
            "newest_version": np.array([one.versions[-1] for one in trajectories]),
            "output": _objects([one.text for one in trajectories]),
        }
    )


def score_columns(groups: list[Group]) -> dict[str, np.ndarray]:
    scores = [score_of(trajectory) for group in groups for trajectory in group.trajectories]
    columns = {"score": np.array([one.value for one in scores]), "extras": _objects([one.extras for one in scores])}
    if baselines := [score_of(group.greedy).value for group in groups if group.greedy for _ in group.trajectories]:
        columns["greedy_score"] = np.array(baselines)
    return columns


def score_of(trajectory: Trajectory) -> Score:
    assert trajectory.score is not None
    return trajectory.score


def _objects(items: Sequence[Any]) -> np.ndarray:
    return np.fromiter(items, object, len(items))
