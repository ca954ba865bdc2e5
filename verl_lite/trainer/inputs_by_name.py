"""What an estimator or a loss gets as `inputs[name]`."""

from typing import Any

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.data.columns import column_of
from verl_lite.episodes.episode import Episode
from verl_lite.errors import Failure, RewardError
from verl_lite.registry import TOKEN_INPUTS, needs_of, policy_losses
from verl_lite.run.context import RunContext
from verl_lite.run.state import TrainState
from verl_lite.workers.actor_loss import LOSS_INPUT


class InputsByName:
    """A name is a per-token column from a pass or from the rollout, or a reward component, or a column of the data."""

    def __init__(self, context: RunContext, state: TrainState, episodes: list[Episode], batch: Batch) -> None:
        self._context = context
        self._found_before = state.found_inputs
        self._episodes = episodes
        self._batch = batch
        self._from_rollout = episodes[0].sequences[0].columns.keys()

    def for_estimator(self, name: str) -> Ragged | np.ndarray:
        """A row of each episode's sampled tokens, or a value for each episode."""
        if name not in TOKEN_INPUTS and name not in self._from_rollout:
            return self._of_each_episode(name)
        if name not in self._batch:
            raise KeyError(f"To read {name}, register the function with needs=[{name!r}]")
        return sampled_by_episode(self._batch, self._batch[name])

    def for_loss(self) -> dict[str, Ragged | np.ndarray]:
        """The columns that the policy loss `needs`, apart from those that the passes give it anyway."""
        loss = policy_losses[self._context.config.actor_rollout_ref.actor.policy_loss.loss_mode]
        columns = {}
        for name in needs_of(loss):
            if name in self._from_rollout:
                columns[LOSS_INPUT + name] = self._batch[name]
            elif name not in TOKEN_INPUTS:
                columns[LOSS_INPUT + name] = self._numbers(name)[self._batch["episode"]]
        return columns

    def _numbers(self, name: str) -> np.ndarray:
        """A loss gets tensors. A table's cells are text, so they are converted."""
        try:
            return np.array(self._of_each_episode(name), np.float32)
        except (TypeError, ValueError) as error:
            raise RewardError(Failure("reward", f"The loss reads {name!r}, which must be numbers: {error}")) from None

    def _of_each_episode(self, name: str) -> np.ndarray:
        episodes = self._episodes
        scored_sources = {one.prompt.source for one in episodes if one.score.extras.get(name) is not None}
        if scored_sources:  # In a mix, the other sources' episodes have no such component, not even when cut short.
            values = [one.score.component(name) if one.prompt.source in scored_sources else None for one in episodes]
        else:
            values = [column_of(episode.prompt, name) for episode in episodes]
        if all(value is None for value in values) and all(episode.score.was_cut_short for episode in episodes):
            return np.zeros(len(episodes))  # No agent has returned yet, so the name may well be right.
        self._check_that_it_exists(name, values)
        if all(isinstance(value, int | float | None) for value in values):
            return np.array(values, float)
        return np.fromiter(values, object, len(values))

    def _check_that_it_exists(self, name: str, values: list[Any]) -> None:
        """A misspelt name fails when it is first read. Later, a component may merely apply to none of a step's rows."""
        if name in self._found_before:
            return
        if all(value is None for value in values) and not self._is_known(name):
            first = self._episodes[0]
            known = ", ".join(sorted({*first.score.extras, *first.prompt.columns, *first.prompt.extra_info}))
            message = f"The algorithm reads {name!r}, but no reward component or column has that name: {known}."
            raise RewardError(Failure("reward", message))
        self._found_before.append(name)

    def _is_known(self, name: str) -> bool:
        """A function's own score is a component only where there are several."""
        for source in self._context.inputs.sources.values():
            functions = source.config.reward.custom_reward_function.names
            if len(functions) > 1 and name in functions:
                return True
        return any(column_of(prompt, name) is not None for prompt in self._context.inputs.train)


def sampled_by_episode(batch: Batch, column: Ragged) -> Ragged:
    """A per-token column as the algorithms see it: one row an episode, with only the tokens in the loss mask."""
    return column.where(batch["loss_mask"]).joined_by(batch["episode"])
