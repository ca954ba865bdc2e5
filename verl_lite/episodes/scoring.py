"""A response's score: the reward function's, the environment's, the reward model's, and DAPO's length penalty."""

from typing import Any

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.config.schema import RewardShapingConfig
from verl_lite.episodes.trajectory import Group, Score, Trajectory
from verl_lite.errors import Failure, RewardError
from verl_lite.preflight.context import RunContext
from verl_lite.preflight.reward_model import RewardModelFacts
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.workers.group import Models


class Scorer:
    def __init__(self, context: RunContext, models: Models) -> None:
        self._config, self._inputs, self._models = context.config.reward, context.inputs, models

    def score(self, groups: list[Group], metrics: StepMetrics, shaped: bool) -> None:
        """Give each trajectory that has none its `score`. The reward function must have answered."""
        if not (unscored := [one for group in groups for one in group.everything if one.score is None]):
            return
        model, lengths = self._inputs.reward_model, np.array([len(one.tokens) for one in unscored])
        scores = self._model_scores(unscored, model, metrics) if model else np.zeros(len(unscored))
        penalties = overlong_penalty(lengths, self._config.reward_kwargs) * shaped
        for trajectory, raw, penalty in zip(unscored, scores.tolist(), penalties.tolist(), strict=True):
            extras = {"reward_model": raw} if model else {}
            if trajectory.interaction and (earned := trajectory.interaction.reward) is not None:
                raw, extras["environment"] = raw + earned, earned
            if reward := trajectory.reward:
                extras |= reward.extras
                if self._config.counts_rule_reward:
                    raw += np.nan if reward.score is None else reward.score
            trajectory.score = Score(raw + penalty, raw, extras)

    def _model_scores(
        self, trajectories: list[Trajectory], model: RewardModelFacts, metrics: StepMetrics
    ) -> np.ndarray:
        tokenizer, pairs = model.tokenizer, [(one.prompt, one.text) for one in trajectories]
        if tokenizer.chat_template:
            chats = [[*prompt.messages, {"role": "assistant", "content": output}] for prompt, output in pairs]
            texts = tokenizer.apply_chat_template(chats, tokenize=False)
        else:
            texts = [_plain_text(prompt.messages, output, self._inputs.tokenizer) for prompt, output in pairs]
        ids = tokenizer(
            texts, add_special_tokens=not tokenizer.chat_template, truncation=True, max_length=model.max_length
        )["input_ids"]
        request = Batch({"response_ids": Ragged.from_rows(ids, np.int32)})
        logits = metrics.measure("reward", self._models.reward_model.classify, request)["logits"].astype(float)
        scores = logits[:, model.label]
        if self._config.reward_model.output == "probability":
            # A single logit stands against 0, which makes this its sigmoid.
            rivals = logits if logits.shape[1] > 1 else np.pad(logits, ((0, 0), (0, 1)))
            scores = np.exp(scores - np.logaddexp.reduce(rivals, axis=1))
        if self._config.on_error == "fail" and len(bad := np.flatnonzero(~np.isfinite(scores))):
            origin, output = trajectories[bad[0]].prompt.origin, trajectories[bad[0]].text
            raise RewardError(Failure("reward", f"The reward model gave {scores[bad[0]]} for {origin}: {output!r}"))
        return scores


def _plain_text(messages: list[dict[str, Any]], output: str, policy_tokenizer: Any) -> str:
    """A base model's response continues its prompt. A chat model's is a turn of its own."""
    return "\n".join(message["content"] for message in messages) + "\n" * bool(policy_tokenizer.chat_template) + output


def overlong_penalty(lengths: np.ndarray, config: RewardShapingConfig) -> np.ndarray:
    buffer = config.overlong_buffer_cfg
    if not buffer.enable:
        return np.zeros(len(lengths))
    return np.minimum(0, -(lengths - (config.max_resp_len - buffer.len)) / buffer.len * buffer.penalty_factor)
