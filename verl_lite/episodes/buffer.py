"""Decides which prompts the rollout may start, and which groups a step trains on. It only keeps the books."""

from collections.abc import Callable

from verl_lite.config.plan import Plan
from verl_lite.episodes.trajectory import Group, Progress
from verl_lite.run.prompt_queue import PromptQueue


class Buffer:
    """The groups that have been admitted and are not yet trained on, the oldest first.

    With 8 prompts a step and 16 ahead it holds 24, and a step takes the oldest 8 that are ready. A slow group is passed
    over until a later step would break the staleness bound, and then the step waits for it. With none ahead, a step
    admits its own prompts and nothing else, which is synchronous training.
    """

    def __init__(self, plan: Plan, prompts: PromptQueue, total_steps: int, draw_size: int, filters: bool) -> None:
        self._batch, self._plan, self._prompts = plan.prompts, plan.rollout, prompts
        self._total_steps, self._draw_size, self._filters = total_steps, draw_size, filters
        self.groups: list[Group] = []

    def admit(self, step: int, version: int) -> list[Group]:
        """The groups that may start now, with the rollout's weights at `version`."""
        if (room := self._room(step, version)) <= 0:
            return []
        started = {group.draw for group in self.groups}
        while len(self._prompts.pending) - len(started) < room:
            batches_before = len(self._prompts.pending) // self._batch if self._plan.prompts_ahead else 0
            self._prompts.draw(self._draw_size, step + batches_before)
        draws = [draw for draw in self._prompts.pending if draw not in started][:room]
        together = None if self._plan.prompts_ahead else Progress()
        self.groups += (admitted := [Group(draw, version, together or Progress()) for draw in draws])
        return admitted

    def unfiltered(self) -> list[Group]:
        """The groups that have their rewards, and that the filter has yet to see."""
        groups = [group for group in self.groups if self._filters and not group.passed_filter]
        rewarded = {progress for progress in {group.progress for group in groups} if progress.rewarded}
        return [group for group in groups if group.progress in rewarded]

    def apply_filter(self, groups: list[Group], keeps: Callable[[Group], bool]) -> list[Group]:
        """Returns the groups that failed it."""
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
            return [group for group in self.groups if group.progress.rewarded]
        # There is nothing to choose between, so the rewards may arrive while the trainer's passes run.
        return [group for group in self.groups if group.progress.generated]

    def take(self, step: int) -> list[Group] | None:
        """The step's groups, or None while it must wait."""
        if len(chosen := self.ready()[: self._batch]) < self._batch:
            return None
        if self._plan.prompts_ahead and not self._plan.drops_stale_groups:
            taken = set(chosen)
            left = (group for group in self.groups if group not in taken)
            if any(self._last_step_of(group) < step + 1 + place // self._batch for place, group in enumerate(left)):
                return None
        return self.remove(chosen)

    def remove(self, groups: list[Group]) -> list[Group]:
        """Their prompts count as dealt with, so no checkpoint will bring them back."""
        if gone := set(groups):
            self.groups = [group for group in self.groups if group not in gone]
            self._prompts.settle({group.draw for group in groups})
        return groups

    def _room(self, step: int, version: int) -> int:
        if not self._plan.prompts_ahead:
            needs_more = len(self.groups) < self._batch and all(group.passed_filter for group in self.groups)
            return self._draw_size if needs_more else 0
        last_step = self._total_steps
        if self._plan.max_age and not self._plan.drops_stale_groups:
            last_step = min(last_step, version + self._plan.max_age)
        return min(self._batch + self._plan.prompts_ahead, (last_step - step + 1) * self._batch) - len(self.groups)

    def _last_step_of(self, group: Group) -> float:
        return group.version + (self._plan.max_age or float("inf"))
