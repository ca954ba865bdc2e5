"""Advantage estimators. Each returns a number an episode, a `Ragged` with one a token, or (advantages, returns)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from verl_lite.algorithms.discounting import discounted_sums
from verl_lite.algorithms.moments import Moments
from verl_lite.batch import Ragged
from verl_lite.config.schema import AlgorithmConfig
from verl_lite.registry import estimators, register_adv_est

# A number for each episode, which holds for all its tokens, or a row of numbers for each episode.
Estimate = np.ndarray | Ragged
SomeEstimate = TypeVar("SomeEstimate", np.ndarray, Ragged)


@dataclass(frozen=True)
class AdvantageInputs:
    """A step's episodes, with only their sampled tokens. Episodes with the same `group` answer the same prompt.

    `scores` is each episode's total reward. Most estimators need no more, so the per-token rewards are made on demand.
    Where each rank holds only some episodes, `over_ranks` turns their moments into the whole step's.
    """

    scores: np.ndarray
    lengths: np.ndarray
    group: np.ndarray
    make_token_rewards: Callable[[], Ragged]
    values: Ragged | None = None
    greedy_scores: np.ndarray | None = None
    lookup: Callable[[str], Any] = dict[str, Any]().__getitem__
    over_ranks: Callable[[Moments], Moments] = lambda moments: moments

    @cached_property
    def token_rewards(self) -> Ragged:
        return self.make_token_rewards()

    def __getitem__(self, name: str) -> Any:
        """A per-token input that the estimator `needs`, or a reward component or a column for each episode."""
        return self.lookup(name)

    def by_group(
        self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], scores: np.ndarray | None = None
    ) -> np.ndarray:
        """`function(scores, lengths)` for each group. Where all scores are equal the result is exactly 0."""
        scores = self.scores if scores is None else scores
        result = np.zeros(len(self.group))
        order = np.argsort(self.group, kind="stable")
        group_starts = np.flatnonzero(np.diff(self.group[order])) + 1
        for members in np.split(order, group_starts):
            members = members[~np.isnan(scores[members])]  # A component need not apply to every episode.
            own = scores[members]
            if len(own) and own.max() > own.min():
                result[members] = function(own, self.lengths[members])
        return result

    def moments(self, estimate: Estimate) -> Moments:
        """Over all sampled tokens of the step."""
        if isinstance(estimate, Ragged):
            return self.over_ranks(Moments.of(estimate.values))
        return self.over_ranks(Moments.of(estimate, repeats=self.lengths))

    def whiten(self, estimate: SomeEstimate) -> SomeEstimate:
        """The result has a mean of 0 and a variance of 1 over all sampled tokens of the step."""
        moments = self.moments(estimate)
        deviation = (moments.squares / max(moments.tokens - 1, 1) + 1e-8) ** 0.5
        if isinstance(estimate, Ragged):
            return estimate.like((estimate.values - moments.mean) / deviation)
        return (estimate - moments.mean) / deviation


def token_rewards(scores: np.ndarray, lengths: np.ndarray, kl: Ragged | None, kl_coef: float) -> Ragged:
    """Each token pays its KL penalty, and an episode's last token gets its score."""
    penalties = np.zeros(lengths.sum(), np.float32) if kl is None else -kl_coef * kl.values
    rewards = Ragged.from_lengths(penalties, lengths)
    rewards.values[rewards.offsets[1:] - 1] += scores
    return rewards


def estimate_advantages(inputs: AdvantageInputs, config: AlgorithmConfig) -> tuple[Estimate, Estimate]:
    """The advantages and the returns."""
    result = estimators[config.adv_estimator](inputs, config, **config.adv_kwargs)
    if isinstance(result, tuple):
        return result
    if not isinstance(result, Ragged):
        result = np.broadcast_to(np.asarray(result, np.float64), len(inputs.scores))
    return result, result


def _centred(scores: np.ndarray, _lengths: np.ndarray) -> np.ndarray:
    return scores - scores.mean()


def _deviation(scores: np.ndarray, config: AlgorithmConfig) -> float:
    return float(scores.std(ddof=1)) + 1e-6 if config.norm_adv_by_std_in_grpo else 1.0


def _normalised_in_groups(inputs: AdvantageInputs, config: AlgorithmConfig, scores: np.ndarray) -> np.ndarray:
    return inputs.by_group(lambda own, _: (own - own.mean()) / _deviation(own, config), scores)


@register_adv_est("gae")
def gae(inputs: AdvantageInputs, config: AlgorithmConfig) -> tuple[Ragged, Ragged]:
    """This one runs on the critic's workers, each on its own episodes."""
    assert inputs.values is not None
    rewards = inputs.token_rewards
    values = inputs.values.values
    next_values = np.roll(values, -1)
    next_values[rewards.offsets[1:] - 1] = 0
    errors = config.gamma * next_values + rewards.values - values
    advantages = discounted_sums(rewards.like(errors), config.gamma * config.lam)
    return inputs.whiten(advantages), rewards.like(advantages.values + values)


@register_adv_est("grpo")
def grpo(inputs: AdvantageInputs, config: AlgorithmConfig) -> np.ndarray:
    return _normalised_in_groups(inputs, config, inputs.scores)


@register_adv_est("gdpo")
def gdpo(inputs: AdvantageInputs, config: AlgorithmConfig) -> np.ndarray:
    """As in verl, with no keys the whole score is the one component."""
    components = [inputs[key].astype(float) for key in config.gdpo_reward_keys or ()] or [inputs.scores]
    parts = np.array([_normalised_in_groups(inputs, config, component) for component in components])
    weights = np.array(config.gdpo_reward_weights or [1.0] * len(parts))

    # A group to which no component applies, such as another task's in a mix, goes by its score.
    has_a_component = np.isin(inputs.group, inputs.group[~np.isnan(components).all(axis=0)])
    return inputs.whiten(np.where(has_a_component, weights @ parts, grpo(inputs, config)))


@register_adv_est("grpo_passk")
def grpo_passk(inputs: AdvantageInputs, config: AlgorithmConfig) -> np.ndarray:
    def lead_of_the_best(scores: np.ndarray, _lengths: np.ndarray) -> np.ndarray:
        return np.maximum(scores - np.sort(scores)[-2], 0) / _deviation(scores, config)

    return inputs.by_group(lead_of_the_best)


@register_adv_est("rloo")
def rloo(inputs: AdvantageInputs, config: AlgorithmConfig) -> np.ndarray:
    return inputs.by_group(lambda scores, _: scores - (scores.sum() - scores) / (len(scores) - 1))


@register_adv_est("opo")
def opo(inputs: AdvantageInputs, config: AlgorithmConfig) -> np.ndarray:
    return inputs.by_group(lambda scores, lengths: scores - np.average(scores, weights=lengths))


@register_adv_est("gpg")
def gpg(inputs: AdvantageInputs, config: AlgorithmConfig) -> np.ndarray:
    return inputs.by_group(_centred) * len(inputs.scores) / max(np.count_nonzero(inputs.scores), 1)


@register_adv_est("remax")
def remax(inputs: AdvantageInputs, config: AlgorithmConfig) -> tuple[Estimate, Estimate]:
    assert inputs.greedy_scores is not None
    returns = _returns(inputs, config, discount=1.0)
    if isinstance(returns, Ragged):
        baseline = returns.spread(inputs.greedy_scores.astype(returns.values.dtype))
        return returns.like(returns.values - baseline.values), returns
    return returns - inputs.greedy_scores.astype(np.float32), returns  # The scores were rounded to float32 too.


@register_adv_est("reinforce_plus_plus")
def reinforce_plus_plus(inputs: AdvantageInputs, config: AlgorithmConfig) -> tuple[Estimate, Estimate]:
    returns: Any = _returns(inputs, config, config.gamma)
    return inputs.whiten(returns), returns


@register_adv_est("reinforce_plus_plus_baseline")
def reinforce_plus_plus_baseline(inputs: AdvantageInputs, config: AlgorithmConfig) -> np.ndarray:
    return inputs.whiten(inputs.by_group(_centred))


def _returns(inputs: AdvantageInputs, config: AlgorithmConfig, discount: float) -> Estimate:
    """With no discount and no KL penalty, every token's return is its episode's score."""
    if discount == 1 and not config.use_kl_in_reward:
        return inputs.scores
    return discounted_sums(inputs.token_rewards, discount)
