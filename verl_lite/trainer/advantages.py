"""From the episodes' scores to their advantages."""

import numpy as np

from verl_lite.algorithms.advantage_columns import advantage_columns
from verl_lite.algorithms.advantages import AdvantageInputs, estimate_advantages, token_rewards
from verl_lite.batch import Batch, Ragged
from verl_lite.episodes.collate import sum_by_episode
from verl_lite.episodes.episode import Group, episodes_of
from verl_lite.errors import Failure, RunFailedError
from verl_lite.run.context import RunContext
from verl_lite.run.state import TrainState
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.inputs_by_name import InputsByName, sampled_by_episode
from verl_lite.trainer.metrics import spreads_of
from verl_lite.workers.group import Models


def add_advantages(
    groups: list[Group], batch: Batch, context: RunContext, state: TrainState, models: Models, metrics: StepMetrics
) -> Batch:
    """The batch with `advantages`, with `returns` for a critic, and with whatever else the policy loss asks for."""
    config = context.config
    episodes = episodes_of(groups)
    by_name = InputsByName(context, state, episodes, batch)
    scores = np.array([episode.score.value for episode in episodes])
    lengths = sum_by_episode(batch, batch["tokens"])

    rewards = scores.astype(np.float32).astype(np.float64)  # As in verl, rewards have the precision of float32.
    if config.algorithm.use_kl_in_reward:
        kl_sums = sum_by_episode(batch, batch["kl_sum"])
        metrics["actor/reward_kl_penalty"] = float((kl_sums / lengths).mean())
        metrics["actor/reward_kl_penalty_coeff"] = state.kl_coef
        if not config.distillation.is_alone:
            rewards -= state.kl_coef * kl_sums
    metrics.update(spreads_of({"critic/score": scores, "critic/rewards": rewards}))

    if config.uses_critic:
        estimated = _on_the_critics_workers(groups, batch, scores, state.kl_coef, models, metrics)
    else:

        def make_token_rewards() -> Ragged:
            kl = sampled_by_episode(batch, batch["kl"]) if "kl" in batch else None
            return token_rewards(scores, lengths, kl, state.kl_coef)

        inputs = AdvantageInputs(
            scores=rewards,
            lengths=lengths,
            group=np.repeat(np.arange(len(groups)), [len(group.episodes) for group in groups]),
            make_token_rewards=make_token_rewards,
            greedy_scores=_greedy_scores(groups),
            lookup=by_name.for_estimator,
        )
        if config.distillation.is_alone:
            advantages = returns = np.zeros(len(episodes))
            estimated = advantage_columns(inputs, advantages, returns, batch)
        else:
            estimated = advantage_columns(inputs, *estimate_advantages(inputs, config.algorithm), batch)

    metrics.update(estimated.meta["metrics"])
    for number, mean in zip(batch["episode"].tolist(), estimated["mean_advantage"].tolist(), strict=True):
        episodes[number].mean_advantage = mean
    return batch.with_columns(**estimated.columns, **by_name.for_loss())


def _on_the_critics_workers(
    groups: list[Group], batch: Batch, scores: np.ndarray, kl_coef: float, models: Models, metrics: StepMetrics
) -> Batch:
    """GAE works on every token, which would take the driver seconds in a large step."""
    for episode in episodes_of(groups):
        if len(episode.sequences) > 1:
            message = (
                f"An episode for {episode.prompt.origin} has {len(episode.sequences)} token sequences. GAE needs each "
                "token's value to follow from the one before it, and nothing orders the tokens of different "
                "sequences. Set algorithm.adv_estimator to one with no critic, such as grpo."
            )
            raise RunFailedError(Failure("raised", message))
    names = [name for name in ("episode", "group", "loss_mask", "values", "kl") if name in batch]
    estimated = models.critic.estimate_advantages(batch.select(*names).with_columns(score=scores), kl_coef)
    metrics.add("perf/worker_seconds", estimated.meta["seconds"])
    return estimated


def _greedy_scores(groups: list[Group]) -> np.ndarray | None:
    """Each episode's ReMax baseline."""
    baselines = [group.greedy.score.value for group in groups if group.greedy for _ in group.episodes]
    return np.array(baselines) if baselines else None
