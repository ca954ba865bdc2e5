"""One training step."""

from typing import Any

from verl_lite.algorithms.kl import next_kl_coef
from verl_lite.batch import Batch
from verl_lite.config.plan import make_plan
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.trainer.advantages import add_advantages
from verl_lite.trainer.experience import Experience
from verl_lite.trainer.metrics import StepMetrics, batch_metrics, policy_metrics
from verl_lite.trainer.state import TrainState
from verl_lite.trainer.updates import TOKENS, Updater


def train_step(
    config: Config, state: TrainState, workers: RayWorkerGroup, experience: Experience, updater: Updater
) -> tuple[Batch, StepMetrics]:
    step, metrics = state.step + 1, StepMetrics()
    trains_actor = step >= config.trainer.critic_warmup

    with metrics.timed("step"):
        # The reward function runs in its own processes while the workers go on with the passes below.
        batch, add_scores = experience.collect(step, state.sampler, metrics)
        tokens = batch.select(*TOKENS)
        if _needs_old_log_probs(config) or not trains_actor:
            old = metrics.measure("old_log_prob", workers["actor"].compute_log_prob, tokens)
            batch = batch.with_columns(old_log_probs=old["log_probs"])
            metrics.update(policy_metrics(old, batch))
        if config.uses_reference:
            reference = metrics.measure("ref", workers["ref"].compute_log_prob, tokens)
            batch = batch.with_columns(ref_log_probs=reference["log_probs"])
        if config.uses_critic:
            values = metrics.measure("values", workers["critic"].compute_values, tokens)
            batch = batch.with_columns(values=values["values"])
        batch = add_scores(batch)

        with metrics.timed("adv"):
            batch = add_advantages(batch, config, state.kl_coef, metrics)
        if config.algorithm.use_kl_in_reward:
            measured = metrics["actor/reward_kl_penalty"]
            state.kl_coef = next_kl_coef(state.kl_coef, measured, len(batch), config.algorithm.kl_ctrl)

        if config.uses_critic:
            updater.update_critic(batch, step, metrics)
        if trains_actor:
            updater.update_actor(batch, step, metrics)
        metrics.update(batch_metrics(batch, config))

    state.step = step
    metrics.update(_pace(config, state, metrics))
    return batch, metrics


def _needs_old_log_probs(config: Config) -> bool:
    """In a step's only update, the log-probs are still the old ones, so they need no pass of their own."""
    algorithm = config.algorithm
    needed_first = algorithm.use_kl_in_reward or algorithm.rollout_correction.rollout_is is not None
    return needed_first or make_plan(config).actor_updates > 1


def _pace(config: Config, state: TrainState, metrics: StepMetrics) -> dict[str, Any]:
    seconds = metrics["timing_s/step"]
    return {
        "perf/time_per_step": seconds,
        "perf/throughput": metrics["perf/total_num_tokens"] / seconds / config.trainer.world_size,
        "training/global_step": state.step,
        "training/epoch": state.sampler.epoch,
    }
