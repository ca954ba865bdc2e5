"""Decides which prompts the rollout may start, and which groups a step trains on. It only keeps the books."""

import math
from collections.abc import Callable

from verl_lite.config.plan import Plan
from verl_lite.data.prompt_queue import PromptQueue
from verl_lite.episodes.episode import Group, Progress


class Buffer:
    """The groups that have been admitted and are not yet trained on, the oldest first.

    With 8 prompts a step and 16 ahead it holds 24, and a step takes the oldest 8 that are ready. A slow group is passed
    over until a later step would break the staleness bound, and then the step waits for it. With none ahead, a step
    admits its own prompts and nothing else, which is synchronous training.
    """

    def __init__(self, plan: Plan, prompts: PromptQueue, total_steps: int, gen_batch_size: int, filters: bool) -> None:
        self._batch_size = plan.prompts
        self._plan = plan.rollout
        self._prompts = prompts
        self._total_steps = total_steps
        self._gen_batch_size = gen_batch_size
        self._filters = filters
        self.groups: list[Group] = []
        self._finished: set[Group] = set()

    def admit(self, step: int, version: int) -> list[Group]:
        """The groups that may start now, with the rollout's weights at `version`."""
        room = self._room(step, version)
        if room <= 0:
            return []
        prompts = self._prompts
        started = {group.queued for group in self.groups}
        while len(prompts.pending) - len(started) < room and prompts.has_batch(self._gen_batch_size):
            batches_before = len(prompts.pending) // self._batch_size if self._plan.prompts_ahead else 0
            prompts.add_batch(self._gen_batch_size, step + batches_before)
        waiting = [queued for queued in prompts.usable() if queued not in started]

        # A synchronous step's groups go to the reward function in one call. Groups that run ahead go one by one.
        shared = None if self._plan.prompts_ahead else Progress()
        admitted = [Group(queued, version, shared or Progress()) for queued in waiting[:room]]
        self.groups += admitted
        return admitted

    def has_run_dry(self) -> bool:
        """Whether the last epoch has too few prompts left for another step."""
        return not self._prompts.can_fill(self._batch_size, self._gen_batch_size)

    def waits_for_rewards(self) -> bool:
        return any(group.progress.generated and not group.progress.rewarded for group in self.groups)

    def newly_finished(self) -> list[Group]:
        """The groups that have got their rewards since the last call, where a step chooses among groups.

        Another thread finishes them at any moment, so the filter and `take` see only those that this has returned.
        """
        if not (self._filters or self._plan.prompts_ahead):
            return []
        groups = [group for group in self.groups if group not in self._finished]
        # Each `Progress` is read once, so that groups which share one finish together.
        progresses = {group.progress for group in groups}
        rewarded = {progress for progress in progresses if progress.rewarded}
        finished = [group for group in groups if group.progress in rewarded]
        self._finished.update(finished)
        return finished

    def unfiltered(self) -> list[Group]:
        """The finished groups that the filter has yet to see."""
        if not self._filters:
            return []
        return [group for group in self.groups if group in self._finished and not group.passed_filter]

    def apply_filter(self, groups: list[Group], keeps: Callable[[Group], bool]) -> list[Group]:
        """Returns the groups that failed the filter."""
        for group in groups:
            group.passed_filter = keeps(group)
        return self.remove([group for group in groups if not group.passed_filter])

    def too_old(self, step: int) -> list[Group]:
        """There are none unless the plan drops stale groups."""
        return [group for group in self.groups if self._last_step_of(group) < step]

    def ready(self) -> list[Group]:
        if self._filters:
            return [group for group in self.groups if group.passed_filter]
        if self._plan.prompts_ahead:
            return [group for group in self.groups if group in self._finished]
        # There is nothing to choose between, so the rewards may arrive while the trainer's passes run.
        return [group for group in self.groups if group.progress.generated]

    def take(self, step: int) -> list[Group] | None:
        """The step's groups, or None while it must wait."""
        chosen = self.ready()[: self._batch_size]
        if len(chosen) < self._batch_size:
            return None
        if self._plan.prompts_ahead and not self._plan.drops_stale_groups and self._would_go_stale(chosen, step):
            return None
        return self.remove(chosen)

    def remove(self, groups: list[Group]) -> list[Group]:
        """The groups' prompts count as dealt with, so no checkpoint will bring them back."""
        gone = set(groups)
        if gone:
            self.groups = [group for group in self.groups if group not in gone]
            self._finished -= gone
            self._prompts.remove({group.queued for group in groups})
        return groups

    def _would_go_stale(self, chosen: list[Group], step: int) -> bool:
        """Whether a group that is left over would be too old by the earliest step that has room for it."""
        taken = set(chosen)
        left_over = [group for group in self.groups if group not in taken]
        for place, group in enumerate(left_over):
            earliest_step = step + 1 + place // self._batch_size
            if self._last_step_of(group) < earliest_step:
                return True
        return False

    def _room(self, step: int, version: int) -> int:
        if not self._plan.prompts_ahead:
            needs_more = len(self.groups) < self._batch_size and all(group.passed_filter for group in self.groups)
            return self._gen_batch_size if needs_more else 0
        last_step = self._total_steps
        if self._plan.max_age and not self._plan.drops_stale_groups:
            last_step = min(last_step, version + self._plan.max_age)
        trainable = (last_step - step + 1) * self._batch_size
        return min(self._batch_size + self._plan.prompts_ahead, trainable) - len(self.groups)

    def _last_step_of(self, group: Group) -> float:
        return group.version + (self._plan.max_age or math.inf)
