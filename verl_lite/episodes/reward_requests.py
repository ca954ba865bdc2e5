"""What the reward function gets to know of an episode."""

from typing import Any

from verl_lite.episodes.episode import Episode
from verl_lite.reward.arguments import RewardRequest
from verl_lite.reward.reasoning import Replies, after_reasoning
from verl_lite.reward.scorers import GEOMETRY3K


def reward_request(episode: Episode, replies: Replies | None, **of_the_run: Any) -> RewardRequest:
    """With `replies`, the request holds no reasoning. That is for the built-in scorers."""
    prompt = episode.prompt
    text = episode.text
    outcome = episode.interaction.outcome if episode.interaction else None
    if outcome and isinstance(outcome.result, str):
        text = after_reasoning(outcome.result) if replies else outcome.result
    elif replies and prompt.data_source == GEOMETRY3K:  # Its scorer also judges the form of the reasoning.
        text = replies.opened_by(prompt.ids.tolist()) + text
    elif replies:
        text = replies.of(prompt.ids.tolist(), episode.tokens[episode.loss_mask].tolist(), text)
    return RewardRequest(
        data_source=prompt.data_source,
        solution_str=text,
        ground_truth=prompt.ground_truth,
        extra_info=_extra_info(episode),
        origin=prompt.origin,
        messages=episode.messages,
        prompt_length=len(prompt.messages),
        is_plain_text=prompt.is_plain_text and not episode.interaction,
        response_ids=episode.tokens,
        columns=prompt.columns,
        **of_the_run,
    )


def _extra_info(episode: Episode) -> dict[str, Any]:
    """verl adds these keys for every response, and counts the prompt and a single response as two turns."""
    info = {
        "truncated": episode.finish_reason != "stop",
        "num_turns": 2,
        "turn_scores": [],
        "tool_rewards": [],
        "rollout_reward_scores": {},
    }
    info |= episode.prompt.extra_info
    record = episode.interaction
    if record:
        info |= record.tool_fields
        info["num_turns"] = record.num_turns
        info["turn_scores"] = record.turn_scores or info["turn_scores"]  # With no environment, a tool may set them.
        info["tool_rewards"] = record.tool_rewards
        if record.outcome:
            info["agent_result"] = record.outcome.result
    return info
