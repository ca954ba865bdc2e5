"""Counts what `on_error=skip` leaves out, and ends a run that has to replace too many of its prompts."""

from collections import deque

from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.episodes.episode import Group
from verl_lite.errors import Failure, RewardError, ToolError
from verl_lite.run.context import RunContext
from verl_lite.tracking.step_metrics import StepMetrics

FEWEST_RECENT = 100


class Skips:
    def __init__(self, context: RunContext) -> None:
        self._config = context.config
        self._sources = context.inputs.sources
        self._has_agent = context.inputs.has_agent
        # Failures come back first, so the window is wide enough to hold the slower successes too.
        at_once = max(context.plan.prompts, self._config.data.gen_batch_size or 0)
        self._window = max(FEWEST_RECENT, 4 * (at_once + context.plan.rollout.prompts_ahead))
        self._recent: deque[bool] = deque(maxlen=self._window)

    def is_empty(self, group: Group) -> bool:
        """Whether a finished group has nothing to train on."""
        if not group.episodes:
            return True
        if not self._sources[group.episodes[0].prompt.source].config.reward.adds_function_score:
            return False
        return all(one.reward is not None and one.reward.score is None for one in group.episodes)

    def count(self, groups: list[Group], metrics: StepMetrics) -> None:
        """For groups that have left the buffer."""
        if self._has_agent:
            metrics.add("episodes/skipped", sum(group.skipped for group in groups))

    def note_usable(self, groups: list[Group]) -> None:
        self._recent.extend(False for _ in groups)

    def note_replaced(self, groups: list[Group], metrics: StepMetrics) -> None:
        """Raises where the share of such prompts is past its limit."""
        self.count(groups, metrics)
        metrics.add("reward/skipped", sum(len(group.episodes) for group in groups))
        metrics.add("train/replaced_prompts", len(groups))
        self._recent.extend(True for _ in groups)
        most = self._config.trainer.max_skipped_share
        replaced = sum(self._recent)
        if replaced > most * self._window or replaced == self._window:
            facts = f"Every response to {replaced} of the last {len(self._recent)} prompts was skipped"
            raise skip_error(f"{facts}, which is past trainer.max_skipped_share={most:g}.", groups[-1])


def skip_error(facts: str, group: Group) -> RewardError | ToolError:
    """`group` is an empty one, which shows whose code failed."""
    if group.episodes:
        return RewardError(Failure("reward", f"{facts} Set reward.on_error=fail to see the cause."))
    advice = f"Unless your code discards them, set {MULTI_TURN}.on_error=fail to see the cause."
    return ToolError(Failure("tool", f"{facts} {advice}"))
