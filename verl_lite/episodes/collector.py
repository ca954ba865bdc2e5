"""Gives the trainer a step's groups, and its validation. Every mode of training goes through the same `take`."""

import time
from functools import partial

import numpy as np

from verl_lite.batch import Batch
from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.data_hooks.curriculum import Curriculum
from verl_lite.episodes import filters
from verl_lite.episodes.buffer import Buffer
from verl_lite.episodes.collate import collate, score_columns
from verl_lite.episodes.generation import Generation
from verl_lite.episodes.requests import Requests
from verl_lite.episodes.runner import EpisodeRunner
from verl_lite.episodes.scoring import Scorer
from verl_lite.episodes.trajectory import Group, Progress
from verl_lite.errors import Failure, RewardError, ToolError
from verl_lite.preflight.context import RunContext
from verl_lite.progress import report_progress
from verl_lite.reward.pool import RewardPool
from verl_lite.run.prompt_queue import Draw, PromptQueue
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.workers.group import Models

REST_S = 0.1


class Collector:
    def __init__(
        self,
        context: RunContext,
        prompts: PromptQueue,
        models: Models,
        requests: Requests,
        generation: Generation,
        pool: RewardPool,
    ) -> None:
        config, plan = context.config, context.plan
        self._context, self._config, self._trainers = context, config, models.group
        self._requests, self._generation, self._pool, self._sampler = requests, generation, pool, prompts.sampler
        self._draw_size, self._filter = config.data.gen_batch_size or plan.prompts, config.algorithm.filter_groups
        self._buffer = Buffer(plan, prompts, context.total_steps, self._draw_size, self._filter.enable)
        self._runner = EpisodeRunner(context, requests, pool, models.group.fail)
        self._scorer = Scorer(context, models)

    def take(self, step: int, metrics: StepMetrics) -> list[Group]:
        """Publish the weights of the step before, admit prompts, and wait until this step's groups are ready."""
        buffer, seen = self._buffer, 0
        version = self._generation.publish(step - 1, metrics)
        self._drop_stale_groups(step, metrics)
        self._admit(step, version)
        # Generating can wait while a batch is ready, unless slow rewards make it worth starting theirs early.
        if any(group.progress.generated and not group.progress.rewarded for group in buffer.groups):
            self._generation.work(metrics)
        while True:
            seen += self._apply_filter(metrics)
            if groups := buffer.take(step):
                break
            if not self._filter.enable or filters.has_tries_left(self._context, seen, len(buffer.groups)):
                self._admit(step, version)
            self._work_or_rest(metrics)
        self._generation.release(metrics)
        if self._filter.enable:
            metrics["train/num_gen_batches"] = seen / self._draw_size
            metrics.add("train/filtered_prompts", 0)
            if not self._context.plan.rollout.prompts_ahead:  # The next step would find them stale.
                self._count_filtered(buffer.remove(buffer.groups), metrics)
        _count_tokens(groups, metrics)
        self._count_skipped(groups, metrics)
        return groups

    def add_scores(self, groups: list[Group], batch: Batch, metrics: StepMetrics, shaped: bool = True) -> Batch:
        """Waits for the reward function, and leaves out the rows that have no score."""
        with metrics.timed("reward"):
            while not all(group.progress.rewarded for group in groups):
                self._rest()
        self._scorer.score(groups, metrics, shaped)
        if shaped:
            self._tell_the_sampler(groups)
        columns = score_columns(groups)
        scored = np.isfinite(columns["score"] + columns.get("greedy_score", 0))
        metrics["reward/skipped"] = int((~scored).sum())
        if not scored.any():
            message = "No response of this batch could be scored. Set reward.on_error=fail to see the cause."
            raise RewardError(Failure("reward", message))
        return batch.with_columns(**columns).take(np.flatnonzero(scored))

    def validate(self, step: int) -> Batch:
        """Every token comes from this step's weights, because no sync can fall within this call."""
        metrics, prompts, progress = StepMetrics(), self._context.inputs.val, Progress()
        self._generation.publish(step, metrics, at_once=True)
        groups = [Group(Draw(row, 0, 0, 0, row), step, progress) for row in range(len(prompts))]
        self._runner.start(groups, prompts, self._config.actor_rollout_ref.rollout.val_kwargs, with_greedy=False)
        while not progress.generated:
            self._work_or_rest(metrics)
        self._generation.release(metrics)
        self._requests.take_usage()
        self._count_skipped(groups, metrics)
        return self.add_scores(groups, collate(groups), metrics, shaped=False)

    def note_usage(self, metrics: StepMetrics) -> None:
        """After a step, add what the rollout did during it."""
        usage, mode = self._requests.take_usage(), self._config.trainer.v1
        for phase in ("gen", "update_weights"):
            metrics.add(f"timing_s/{phase}", 0.0)
        metrics["perf/peak_memory_gb/gen"] = usage.peak_memory_gb
        metrics.add("perf/worker_seconds", 0 if mode.is_separate else usage.longest_seconds)
        seconds = metrics["timing_s/step" if mode.is_async else "timing_s/gen"]
        metrics["perf/generated_tokens_per_second"] = metrics["perf/generated_tokens"] / seconds
        if mode.is_async:
            waited = metrics["timing_s/gen"] + metrics["timing_s/reward"]
            metrics["perf/idle_share/trainer"] = waited / metrics["timing_s/step"]
            metrics["perf/idle_share/rollout"] = max(0, 1 - usage.mean_seconds / (time.perf_counter() - usage.start))

    def close(self) -> None:
        self._generation.close()
        self._runner.close()

    def _admit(self, step: int, version: int) -> None:
        groups, settings = self._buffer.admit(step, version), self._config.actor_rollout_ref.rollout
        self._runner.start(
            groups, self._context.inputs.train, settings, self._config.algorithm.adv_estimator == "remax"
        )

    def _drop_stale_groups(self, step: int, metrics: StepMetrics) -> None:
        if self._context.plan.rollout.drops_stale_groups:
            for group in (dropped := self._buffer.remove(self._buffer.too_old(step))):
                group.progress.cancel()
            metrics["training/off_policy/dropped_prompts"] = len(dropped)

    def _apply_filter(self, metrics: StepMetrics) -> int:
        """Returns how many groups it saw."""
        if groups := self._buffer.unfiltered():
            self._scorer.score(groups, metrics, shaped=True)
            keeps = partial(filters.varies, metric=self._filter.metric)
            self._count_filtered(self._buffer.apply_filter(groups, keeps), metrics)
        return len(groups)

    def _count_filtered(self, groups: list[Group], metrics: StepMetrics) -> None:
        metrics.add("train/filtered_prompts", len(groups))
        self._tell_the_sampler(groups)
        _count_tokens(groups, metrics)

    def _tell_the_sampler(self, groups: list[Group]) -> None:
        if not isinstance(self._sampler, Curriculum):
            return
        for group in groups:
            if scores := [one.score.value for one in group.trajectories if one.score and np.isfinite(one.score.value)]:
                self._sampler.observe(group.draw.row, scores)

    def _count_skipped(self, groups: list[Group], metrics: StepMetrics) -> None:
        if self._context.inputs.agent:
            metrics["episodes/skipped"] = sum(group.skipped for group in groups)
        if not any(group.trajectories for group in groups):
            message = f"Every episode of this batch was left out. Set {MULTI_TURN}.on_error=fail to see the cause."
            raise ToolError(Failure("tool", message))

    def _work_or_rest(self, metrics: StepMetrics) -> None:
        self._pool.work()
        self._raise_if_failed()
        if not self._generation.work(metrics):
            is_generating = not all(group.progress.generated for group in self._buffer.groups)
            with metrics.timed("gen" if is_generating else "reward"):
                self._rest()

    def _rest(self) -> None:
        self._runner.changed.wait(REST_S)
        self._runner.changed.clear()
        self._pool.work()
        report_progress()  # The rollout and the reward function have limits of their own.
        self._raise_if_failed()

    def _raise_if_failed(self) -> None:
        self._trainers.raise_if_failed()
        self._runner.raise_if_failed()


def _count_tokens(groups: list[Group], metrics: StepMetrics) -> None:
    metrics.add(
        "perf/generated_tokens",
        sum(int(np.count_nonzero(one.loss_mask)) for group in groups for one in group.everything),
    )
