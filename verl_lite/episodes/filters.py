"""DAPO's dynamic sampling: a group whose responses all score the same teaches nothing, so it is replaced."""

import math

from verl_lite.episodes.episode import Group
from verl_lite.errors import Failure, RewardError
from verl_lite.run.context import RunContext

FEWEST_TRIES = 10


def varies(group: Group, metric: str) -> bool:
    scores = [episode.score for episode in group.episodes if math.isfinite(episode.score.value)]
    if metric == "score":
        return len({score.raw for score in scores}) > 1
    if metric in ("reward", "seq_reward", "seq_final_reward"):
        return len({score.value for score in scores}) > 1
    if any(metric not in score.extras and score.component(metric) is None for score in scores):
        message = f"algorithm.filter_groups.metric={metric}, but the reward returns no such key."
        raise RewardError(Failure("reward", message))
    return len({score.component(metric) for score in scores}) > 1


def has_tries_left(context: RunContext, seen: int, candidates: int) -> bool:
    """In this step the filter has `seen` so many groups. Groups that were admitted ahead do not count as tries.

    With no try left, it raises unless the `candidates`, which have passed or still may, could fill the step.
    """
    config = context.config
    plan = context.plan
    size = config.data.gen_batch_size or plan.prompts
    most = config.algorithm.filter_groups.max_num_gen_batches
    tries = most if most > 0 else max(len(context.inputs.train) // size, FEWEST_TRIES)
    if seen < tries * size + plan.rollout.prompts_ahead:
        return True
    if candidates < plan.prompts:
        message = (
            f"After {tries} tries, only {candidates} of the {plan.prompts} groups that a step needs vary in "
            f"{config.algorithm.filter_groups.metric!r}. The prompts are too easy or too hard, or the reward is "
            "constant. Raise algorithm.filter_groups.max_num_gen_batches to try for longer."
        )
        raise RewardError(Failure("reward", message))
    return False
