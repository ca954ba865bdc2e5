"""An episode's score. `add_up` is the one place where its parts come together."""

import math
import reprlib
from dataclasses import dataclass
from typing import Any

from verl_lite.config.rewards import RewardConfig, RewardShapingConfig
from verl_lite.config.schema import Config
from verl_lite.episodes.episode import Episode, Group, Score
from verl_lite.errors import Failure, RewardError
from verl_lite.reward.results import LARGEST_SCORE, ImpliedAcc, RewardResult
from verl_lite.tools.calls import AgentOutcome


@dataclass(frozen=True)
class ScoreParts:
    """Each of the first four is None where it does not apply to the episode."""

    function: RewardResult | None  # The user's functions, weighted, or else a built-in scorer. See `reward/pool.py`.
    environment: float | None  # The sum of what the environment's `step` returned. See `conversation.py`.
    agent: AgentOutcome | None  # What the user's own agent returned. See `outside_agent.py`.
    reward_model: float | None  # See `reward_model.py`.
    length_penalty: float


def parts_of(episode: Episode, reward_model: float | None, shaping: RewardShapingConfig | None) -> ScoreParts:
    """Validation has no `shaping`."""
    return ScoreParts(
        function=episode.reward,
        environment=episode.interaction.reward if episode.interaction else None,
        agent=episode.interaction.outcome if episode.interaction else None,
        reward_model=reward_model,
        length_penalty=overlong_penalty(_length_of(episode, shaping), shaping) if shaping else 0.0,
    )


def _length_of(episode: Episode, shaping: RewardShapingConfig) -> int:
    """An agent's sequences share no limit, and each may also fill the room that its prompt has left."""
    if episode.interaction and episode.interaction.outcome:
        return min(max(len(sequence.tokens) for sequence in episode.sequences), shaping.max_resp_len)
    return len(episode.tokens)


def add_up(parts: ScoreParts, config: RewardConfig, origin: str) -> Score:
    """The score is the sum of the parts, and its extras are the components that are logged and can be filtered on.

    Beside a reward model, a built-in scorer is by default only logged. A KL penalty is not a part either.
    That is subtracted later, in `trainer/advantages.py`.
    """
    raw = 0.0
    extras: dict[str, Any] = {}
    if parts.reward_model is not None:
        raw += parts.reward_model
        extras["reward_model"] = parts.reward_model
    if parts.environment is not None:
        raw += parts.environment
        extras["environment"] = parts.environment
    if parts.agent is not None and parts.agent.score is not None:
        raw += parts.agent.score
        extras |= parts.agent.extras | {"agent": parts.agent.score}
    was_cut_short = parts.agent is not None and parts.agent.was_cut_short
    if was_cut_short:
        extras["agent"] = 0.0
    if parts.function is not None:
        extras |= parts.function.extras
        if config.adds_function_score:
            raw += math.nan if parts.function.score is None else parts.function.score

    if abs(raw) > LARGEST_SCORE:
        if config.on_error == "fail":
            message = f"The rewards for {origin} add up to {raw:g}, which is too large for float32."
            raise RewardError(Failure("reward", message))
        raw = math.nan
    if isinstance(extras.get("acc"), ImpliedAcc):
        # A function that also scores other sources has to return some number for an environment's rows.
        extras["acc"] = float(extras["acc"]) if parts.environment is None and "agent" not in extras else raw
    return Score(raw + parts.length_penalty, raw, extras, was_cut_short)


def require_agents_scores(episodes: list[Episode], config: Config) -> None:
    """For a run with no reward function. Only now does it show whether its agent gives a score, or merely a result."""
    if config.reward.reward_model.classifies or config.distillation.is_alone:
        return
    for episode in episodes:
        outcome = episode.interaction.outcome if episode.interaction else None
        if outcome and outcome.score is None and not outcome.was_cut_short:
            message = (
                f"The agent returned {reprlib.repr(outcome.result)} for {episode.prompt.origin}, which is no score, "
                "and the run has no reward function. Return a number, or set reward.custom_reward_function.path."
            )
            raise RewardError(Failure("reward", message))


def overlong_penalty(length: int, config: RewardShapingConfig) -> float:
    """DAPO's penalty grows from 0 to `penalty_factor` over the last `len` tokens before the limit."""
    buffer = config.overlong_buffer_cfg
    if not buffer.enable:
        return 0.0
    excess = length - (config.max_resp_len - buffer.len)
    return min(0.0, -excess / buffer.len * buffer.penalty_factor)


def is_usable(episode: Episode, group: Group) -> bool:
    """Under `reward.on_error=skip`, the episode or its ReMax baseline may have no score."""
    baseline = group.greedy.score.value if group.greedy else 0.0
    return math.isfinite(episode.score.value + baseline) and episode.sampled_tokens > 0
