"""Asks the reward model, a sequence classifier on the trainer's workers, for its part of each score."""

import numpy as np

from verl_lite.batch import Batch, Ragged
from verl_lite.data.chat import Chat
from verl_lite.data.messages import without_pictures
from verl_lite.data.records import BadRow
from verl_lite.episodes.episode import Episode
from verl_lite.errors import Failure, RewardError
from verl_lite.models.facts import RewardModelFacts
from verl_lite.run.context import RunContext
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.workers.group import Models


class RewardModelClient:
    def __init__(self, context: RunContext, facts: RewardModelFacts, models: Models) -> None:
        self._config = context.config.reward
        self._facts = facts
        self._models = models
        self._policy_chats = bool(context.inputs.tokenizer.chat_template)
        self._chat = None
        if facts.tokenizer.chat_template:
            self._chat = Chat(facts.tokenizer, context.config.data.template_date)

    def scores(self, episodes: list[Episode], metrics: StepMetrics) -> list[float]:
        texts = [self._text(episode) for episode in episodes]
        encoded = self._facts.tokenizer(
            texts, add_special_tokens=not self._chat, truncation=True, max_length=self._facts.max_length
        )
        request = Batch({"response_ids": Ragged.from_rows(encoded["input_ids"], np.int32)})
        logits = metrics.measure("reward", self._models.reward_model.classify, request)["logits"].astype(float)

        scores = logits[:, self._facts.label]
        if self._config.reward_model.output == "probability":
            # A single logit stands against 0, which makes this its sigmoid.
            rivals = logits if logits.shape[1] > 1 else np.pad(logits, ((0, 0), (0, 1)))
            scores = np.exp(scores - np.logaddexp.reduce(rivals, axis=1))

        for episode, score in zip(episodes, scores, strict=True):
            if self._config.on_error == "fail" and not np.isfinite(score):
                message = f"The reward model gave {score} for {episode.prompt.origin}: {episode.text!r}"
                raise RewardError(Failure("reward", message))
        return scores.tolist()

    def _text(self, episode: Episode) -> str:
        prompt = episode.prompt
        if self._chat is None:
            # A base model's response continues its prompt. A chat model's is a turn of its own.
            separator = "\n" if self._policy_chats else ""
            return "\n".join(message["content"] for message in prompt.messages) + separator + episode.text
        try:
            return self._chat.render(
                [*without_pictures(prompt.messages), {"role": "assistant", "content": episode.text}]
            )
        except BadRow as error:
            raise RewardError(Failure("reward", f"The reward model cannot read {prompt.origin}: {error}.")) from None
