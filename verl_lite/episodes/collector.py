"""Gives the trainer a step's groups, and its validation. Every mode of training goes through the same `take`."""

import math
from functools import partial

import numpy as np

from verl_lite.data.curriculum import Curriculum
from verl_lite.data.prompt_queue import PromptQueue, QueuedPrompt
from verl_lite.episodes import filters
from verl_lite.episodes.buffer import Buffer
from verl_lite.episodes.episode import Group, Progress
from verl_lite.episodes.reward_model import RewardModelClient
from verl_lite.episodes.rollout_workers import RolloutWorkers
from verl_lite.episodes.router import Usage
from verl_lite.episodes.runner import EpisodeRunner
from verl_lite.episodes.score import add_up, is_usable, parts_of
from verl_lite.episodes.skips import Skips, skip_error
from verl_lite.errors import Failure, RewardError
from verl_lite.run.context import RunContext
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.utils.progress import report_progress
from verl_lite.workers.group import Models

REST_S = 0.1


class OutOfPromptsError(Exception):
    """The last epoch ended while a step was still replacing prompts."""


class Collector:
    """The main thread's view of the episodes. It starts them, waits for them, and chooses those of a step."""

    def __init__(self, context: RunContext, prompts: PromptQueue, models: Models, rollout: RolloutWorkers) -> None:
        self._context = context
        self._config = context.config
        self._trainers = models.group
        self._rollout = rollout
        self._sampler = prompts.sampler
        self._filter = self._config.algorithm.filter_groups
        self._gen_batch_size = self._config.data.gen_batch_size or context.plan.prompts
        self._buffer = Buffer(context.plan, prompts, context.total_steps, self._gen_batch_size, self._filter.enable)
        self._runner = EpisodeRunner(context, rollout.router, models)
        self._rewards = self._runner.rewards
        self._skips = Skips(context)
        self._reward_model = None
        if context.inputs.reward_model:
            self._reward_model = RewardModelClient(context, context.inputs.reward_model, models)

    def take(self, step: int, metrics: StepMetrics) -> list[Group]:
        """Admit prompts, and wait until this step's groups are generated. Their rewards may still be under way."""
        trainer_version = step - 1
        rollout_version = self._rollout.sync_if_due(trainer_version, metrics)
        self._drop_stale_groups(step, metrics)
        self._admit(step, rollout_version)
        # Generating can wait while a batch is ready, unless slow rewards make it worth starting theirs early.
        if self._buffer.waits_for_rewards():
            self._rollout.generate(trainer_version, metrics)

        seen_by_filter = 0
        while True:
            self._replace_empty_groups(metrics)
            seen_by_filter += self._apply_filter(metrics)
            groups = self._buffer.take(step)
            if groups:
                break
            if self._buffer.has_run_dry():
                self._rollout.make_way(metrics)
                raise OutOfPromptsError
            candidates = len(self._buffer.groups)
            if not self._filter.enable or filters.has_tries_left(self._context, seen_by_filter, candidates):
                self._admit(step, rollout_version)
            self._generate_or_rest(trainer_version, metrics)
        self._rollout.make_way(metrics)

        if self._filter.enable:
            self._end_filtering(seen_by_filter, metrics)
        self._count_finished(groups, metrics)
        _require_an_episode(groups)
        return groups

    def score(self, groups: list[Group], metrics: StepMetrics, for_training: bool = True) -> np.ndarray:
        """Wait for the reward function, score each episode, and take those with no score out of their groups.

        Returns, for each episode that the groups had, whether it is still there.
        """
        with metrics.timed("reward"):
            while not all(group.progress.rewarded for group in groups):
                if not self._judge_if_due(1, metrics):
                    self._rest()
        self._add_scores(groups, metrics, for_training)
        if for_training:
            self._tell_the_sampler(groups)

        is_kept: list[bool] = []
        for group in groups:
            usable = [is_usable(episode, group) for episode in group.episodes]
            group.episodes = [episode for episode, keep in zip(group.episodes, usable, strict=True) if keep]
            is_kept += usable
        metrics.add("reward/skipped", is_kept.count(False))
        if not any(is_kept):
            message = "No response of this batch could be scored. Set reward.on_error=fail to see the cause."
            raise RewardError(Failure("reward", message))
        return np.array(is_kept)

    def validate(self, version: int) -> list[Group]:
        """Every token comes from this version of the weights, because no sync can fall within this call."""
        metrics = StepMetrics()
        prompts = self._context.inputs.val
        progress = Progress()
        groups = []
        for row in range(len(prompts)):
            queued = QueuedPrompt(row, epoch=0, step=0, attempt=0, place=row)
            groups.append(Group(queued, version, progress, split="val"))

        self._rollout.sync_if_due(version, metrics, at_once=True)
        self._runner.start(groups, prompts, self._config.actor_rollout_ref.rollout.val_kwargs, with_greedy=False)
        while not progress.generated:
            self._generate_or_rest(version, metrics)
        self._rollout.make_way(metrics)
        self.take_usage()  # Validation's work is no part of the next step's metrics.

        _require_an_episode(groups)
        sizes = [len(group.episodes) for group in groups]
        self.score(groups, metrics, for_training=False)
        for group, size in zip(groups, sizes, strict=True):
            group.skipped += size - len(group.episodes)
        return groups

    def take_usage(self) -> Usage:
        """What the rollout has done since the last call."""
        return self._rollout.router.take_usage()

    def close(self) -> None:
        self._rollout.close()
        self._runner.close()

    def _admit(self, step: int, rollout_version: int) -> None:
        groups = self._buffer.admit(step, rollout_version)
        with_greedy = self._config.algorithm.adv_estimator == "remax"
        self._runner.start(groups, self._context.inputs.train, self._config.actor_rollout_ref.rollout, with_greedy)

    def _add_scores(self, groups: list[Group], metrics: StepMetrics, for_training: bool) -> None:
        """DAPO's filter may have scored some already. The reward function must have answered."""
        episodes = [episode for group in groups for episode in group.with_greedy if not episode.has_score]
        if not episodes:
            return
        from_model = self._reward_model.scores(episodes, metrics) if self._reward_model else [None] * len(episodes)
        for episode, model_score in zip(episodes, from_model, strict=True):
            settings = self._context.inputs.sources[episode.prompt.source].config.reward
            shaping = settings.reward_kwargs if for_training else None
            episode.score = add_up(parts_of(episode, model_score, shaping), settings, episode.prompt.origin)

    def _drop_stale_groups(self, step: int, metrics: StepMetrics) -> None:
        if not self._context.plan.rollout.drops_stale_groups:
            return
        dropped = self._buffer.remove(self._buffer.too_old(step))
        for group in dropped:
            group.progress.cancel()
        metrics["training/off_policy/dropped_prompts"] = len(dropped)
        self._skips.count(dropped, metrics)

    def _replace_empty_groups(self, metrics: StepMetrics) -> None:
        """A synchronous step without the filter chooses nothing, and just has fewer rows."""
        empty = [group for group in self._buffer.newly_finished() if self._skips.is_empty(group)]
        if empty:
            self._skips.note_replaced(self._buffer.remove(empty), metrics)

    def _apply_filter(self, metrics: StepMetrics) -> int:
        """Returns how many groups the filter saw."""
        groups = self._buffer.unfiltered()
        if groups:
            self._add_scores(groups, metrics, for_training=True)
            keeps = partial(filters.varies, metric=self._filter.metric)
            self._count_filtered(self._buffer.apply_filter(groups, keeps), metrics)
        return len(groups)

    def _end_filtering(self, seen_by_filter: int, metrics: StepMetrics) -> None:
        metrics["train/num_gen_batches"] = seen_by_filter / self._gen_batch_size
        metrics.add("train/filtered_prompts", 0)
        if not self._context.plan.rollout.prompts_ahead:  # The next step would find the spare groups stale.
            self._count_filtered(self._buffer.remove(self._buffer.groups), metrics)

    def _count_filtered(self, groups: list[Group], metrics: StepMetrics) -> None:
        metrics.add("train/filtered_prompts", len(groups))
        self._count_finished(groups, metrics)
        self._tell_the_sampler(groups)

    def _count_finished(self, groups: list[Group], metrics: StepMetrics) -> None:
        tokens = sum(episode.sampled_tokens for group in groups for episode in group.with_greedy)
        metrics.add("perf/generated_tokens", tokens)
        self._skips.count(groups, metrics)
        self._skips.note_usable(groups)

    def _tell_the_sampler(self, groups: list[Group]) -> None:
        if not isinstance(self._sampler, Curriculum):
            return
        for group in groups:
            scores = [episode.score.value for episode in group.episodes if episode.has_score]
            scores = [score for score in scores if math.isfinite(score)]
            if scores:
                self._sampler.observe(group.queued.row, scores)

    def _generate_or_rest(self, trainer_version: int, metrics: StepMetrics) -> None:
        self._rewards.work()
        self._raise_if_failed()
        # The judge puts a colocated rollout to sleep, so it waits for a whole batch while that has work.
        fewest_groups = self._context.plan.prompts if self._rollout.router.has_requests else 1
        with metrics.timed("reward"):
            has_judged = self._judge_if_due(fewest_groups, metrics)
        if has_judged or self._rollout.generate(trainer_version, metrics):
            return
        is_generating = not all(group.progress.generated for group in self._buffer.groups)
        with metrics.timed("gen" if is_generating else "reward"):
            self._rest()

    def _judge_if_due(self, fewest_groups: int, metrics: StepMetrics) -> bool:
        judge = self._rewards.judge
        if not judge or judge.waiting_groups < fewest_groups:
            return False
        self._rollout.make_way(metrics)
        judge.serve(self._rest, self._rewards.excuse)
        return True

    def _rest(self) -> None:
        self._runner.changed.wait(REST_S)
        self._runner.changed.clear()
        self._rewards.work()
        report_progress()  # The rollout and the reward function have limits of their own.
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        self._trainers.raise_if_failed()
        self._runner.raise_if_failed()


def _require_an_episode(groups: list[Group]) -> None:
    if not any(group.episodes for group in groups):
        raise skip_error("Every episode of this batch was left out.", groups[0])
