"""Advantage estimators. Each returns a number a response, a `Ragged` with one a token, or (advantages, returns)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from verl_lite.batch import Ragged
from verl_lite.config.plan import ceil_div
from verl_lite.config.schema import AlgorithmConfig
from verl_lite.registry import estimators, register_adv_est

SCAN_BLOCK = 64


@dataclass(frozen=True)
class AdvantageInputs:
    """A whole training step. Responses with the same `group` answer the same prompt."""

    token_rewards: Ragged
    group: np.ndarray
    values: Ragged | None = None
    greedy_scores: np.ndarray | None = None
    lookup: Callable[[str], Any] = dict[str, Any]().__getitem__

    def __getitem__(self, name: str) -> Any:
        """A per-token input that the estimator `needs`, or a reward component or a column for each response."""
        return self.lookup(name)

    @cached_property
    def scores(self) -> np.ndarray:
        """The total reward of each response."""
        return self.token_rewards.row_sums()

    def by_group(
        self, function: Callable[[np.ndarray, np.ndarray], np.ndarray], scores: np.ndarray | None = None
    ) -> np.ndarray:
        """`function(scores, lengths)` for each group. Where all scores are equal the result is exactly 0."""
        result, lengths = np.zeros(len(self.group)), self.token_rewards.lengths
        scores = self.scores if scores is None else scores
        order = np.argsort(self.group, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(self.group[order])) + 1):
            rows = rows[~np.isnan(scores[rows])]  # A component need not apply to every response.
            if len(rows) and np.ptp(scores[rows]) > 0:
                result[rows] = function(scores[rows], lengths[rows])
        return result


def estimate_advantages(inputs: AdvantageInputs, config: AlgorithmConfig) -> tuple[Ragged, Ragged]:
    """Advantages and returns for each token."""
    result = estimators[config.adv_estimator](inputs, config, **config.adv_kwargs)
    if isinstance(result, tuple):
        return result
    if not isinstance(result, Ragged):
        result = inputs.token_rewards.spread(np.asarray(result, inputs.token_rewards.values.dtype))
    return result, result


def whiten(column: Ragged) -> Ragged:
    if len(column.values) < 2:
        return column.like(np.zeros_like(column.values))
    centred = column.values - float(column.values.mean(dtype=np.float64))
    variance = float(np.square(centred).sum(dtype=np.float64)) / (len(centred) - 1)
    centred /= (variance + 1e-8) ** 0.5
    return column.like(centred)


def discounted_sums(column: Ragged, discount: float) -> Ragged:
    """y[t] = x[t] + discount * y[t + 1] in each row."""
    sums = column.like(np.empty_like(column.values))
    for slab, places in zip(column.slabs(), sums.slabs(), strict=True):
        for place, row in zip(places, _padded_discounted_sums(slab, discount), strict=True):
            place[:] = row[: len(place)]
    return sums


def _padded_discounted_sums(column: Ragged, discount: float) -> np.ndarray:
    """A block of positions at a time, as a matrix product."""
    dtype, steps = column.values.dtype, np.arange(SCAN_BLOCK)
    padded = np.zeros((len(column), ceil_div(column.lengths.max(), SCAN_BLOCK) * SCAN_BLOCK), dtype)
    for place, row in zip(padded, column, strict=True):
        place[: len(row)] = row
    within = np.tril(discount ** np.abs(steps[:, None] - steps)).astype(dtype)
    blocks = (padded.reshape(-1, SCAN_BLOCK) @ within).reshape(len(column), -1, SCAN_BLOCK)
    from_next = (discount ** (SCAN_BLOCK - steps)).astype(dtype)
    for block in reversed(range(blocks.shape[1] - 1)):
        blocks[:, block] += blocks[:, block + 1, :1] * from_next
    return blocks.reshape(padded.shape)


def _centred(scores: np.ndarray, _lengths: np.ndarray) -> np.ndarray:
    return scores - scores.mean()


def _deviation(scores: np.ndarray, config: AlgorithmConfig) -> float:
    return float(scores.std(ddof=1)) + 1e-6 if config.norm_adv_by_std_in_grpo else 1.0


@register_adv_est("gae")
def gae(inputs: AdvantageInputs, config: AlgorithmConfig) -> tuple[Ragged, Ragged]:
    assert inputs.values is not None
    rewards, values = inputs.token_rewards, inputs.values.values
    errors = np.roll(values, -1).astype(np.result_type(values, rewards.values), copy=False)  # The next values.
    errors[rewards.offsets[1:] - 1] = 0
    errors *= config.gamma
    errors += rewards.values
    errors -= values
    advantages = discounted_sums(rewards.like(errors), config.gamma * config.lam)
    return whiten(advantages), rewards.like(advantages.values + values)


@register_adv_est("grpo")
def grpo(inputs: AdvantageInputs, config: AlgorithmConfig) -> np.ndarray:
    return inputs.by_group(lambda scores, _: (scores - scores.mean()) / _deviation(scores, config))


@register_adv_est("gdpo")
def gdpo(inputs: AdvantageInputs, config: AlgorithmConfig) -> Ragged:
    """As in verl, with no keys the whole score is the one component."""
    rewards, components = inputs.token_rewards, [inputs[key].astype(float) for key in config.gdpo_reward_keys or ()]
    parts = [inputs.by_group(lambda s, _: (s - s.mean()) / _deviation(s, config), one) for one in components or [None]]
    total = np.array(config.gdpo_reward_weights or [1.0] * len(parts)) @ np.array(parts)
    return whiten(rewards.spread(total.astype(rewards.values.dtype)))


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
def remax(inputs: AdvantageInputs, config: AlgorithmConfig) -> tuple[Ragged, Ragged]:
    assert inputs.greedy_scores is not None
    returns = discounted_sums(inputs.token_rewards, 1.0)
    baseline = returns.spread(inputs.greedy_scores.astype(returns.values.dtype))
    return returns.like(returns.values - baseline.values), returns


@register_adv_est("reinforce_plus_plus")
def reinforce_plus_plus(inputs: AdvantageInputs, config: AlgorithmConfig) -> tuple[Ragged, Ragged]:
    returns = discounted_sums(inputs.token_rewards, config.gamma)
    return whiten(returns), returns


@register_adv_est("reinforce_plus_plus_baseline")
def reinforce_plus_plus_baseline(inputs: AdvantageInputs, config: AlgorithmConfig) -> Ragged:
    rewards = inputs.token_rewards
    return whiten(rewards.spread(inputs.by_group(_centred).astype(rewards.values.dtype)))
