"""An episode is one try at one prompt. It leaves one or more token sequences, and gets one score."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from verl_lite.batch import Context, Media
from verl_lite.data.messages import without_pictures
from verl_lite.data.prompt_queue import QueuedPrompt
from verl_lite.data.prompts import Prompt
from verl_lite.episodes.interaction import Interaction
from verl_lite.reward.results import RewardResult
from verl_lite.rollout.interface import FinishReason
from verl_lite.tools.calls import Message
from verl_lite.workers.records import Records

Ending = FinishReason | Literal["max_turns"]


@dataclass(eq=False)
class TokenSequence:
    """A context and the tokens that follow it. It becomes one row of a batch.

    The tokens begin and end with sampled ones. Between turns they hold results and observations, which are not in
    `loss_mask`. `columns` has the rollout's per-token data, such as log-probs, with zeros for those tokens.

    A sequence of an outside agent's has its own `messages`, as the agent sent them, and the `text` of its own turns.
    """

    context: Context
    tokens: np.ndarray
    loss_mask: np.ndarray
    columns: dict[str, np.ndarray]
    messages: list[Message] | None = None
    text: str | None = None
    records: Records | None = None
    media: tuple[Media, ...] = ()  # The pictures among `tokens`, counted from the first of those.
    sampled_tokens: int = field(init=False)

    def __post_init__(self) -> None:
        self.sampled_tokens = int(np.count_nonzero(self.loss_mask))

    @property
    def all_media(self) -> tuple[Media, ...]:
        """Counted from the context's start."""
        return self.context.media + tuple(item.moved(len(self.context)) for item in self.media)


@dataclass(frozen=True)
class Score:
    """`raw` is before the length penalty. Both are NaN for an episode that could not be scored."""

    value: float
    raw: float
    extras: dict[str, Any]
    was_cut_short: bool = False  # The agent raised at a limit, so it returned none of its components.

    def component(self, name: str) -> Any:
        """The score stands in for a missing `acc`. An agent that was cut short gets 0, so that its failure counts."""
        value = self.extras.get(name)
        if value is not None:
            return value
        if name == "acc" and (self.was_cut_short or "environment" in self.extras or "agent" in self.extras):
            return self.raw
        return 0.0 if self.was_cut_short else None


@dataclass(eq=False)
class Episode:
    """`text` is what the model wrote, in all its turns. The last three fields are filled in as the step goes on.

    `reward` is the reward function's result, which is one part of the `score` (see `score.py`).
    """

    prompt: Prompt
    sequences: list[TokenSequence]
    text: str
    finish_reason: Ending
    interaction: Interaction | None = None
    reward: RewardResult | None = None
    _score: Score | None = None
    mean_advantage: float | None = None

    @property
    def has_score(self) -> bool:
        return self._score is not None

    @property
    def score(self) -> Score:
        assert self._score is not None, "This episode has not been scored yet"
        return self._score

    @score.setter
    def score(self, score: Score) -> None:
        self._score = score

    @property
    def tokens(self) -> np.ndarray:
        """The tokens of all sequences end to end, without their contexts."""
        return joined([sequence.tokens for sequence in self.sequences])

    @property
    def loss_mask(self) -> np.ndarray:
        return joined([sequence.loss_mask for sequence in self.sequences])

    @property
    def sampled_tokens(self) -> int:
        return sum([sequence.sampled_tokens for sequence in self.sequences])

    @property
    def messages(self) -> list[Message]:
        """As text, with a placeholder for each picture."""
        replies = self.interaction.messages if self.interaction else [{"role": "assistant", "content": self.text}]
        return without_pictures([*self.prompt.messages, *replies])


@dataclass(eq=False)
class Progress:
    """How far the groups have come that go to the reward function in one call. The episodes' thread sets it."""

    generated: bool = False
    rewarded: bool = False
    cancel: Callable[[], object] = lambda: None


@dataclass(eq=False)
class Group:
    """The episodes of one prompt. `version` is that of the rollout's weights when the group was admitted."""

    queued: QueuedPrompt
    version: int
    progress: Progress
    episodes: list[Episode] = field(default_factory=list)
    greedy: Episode | None = None  # ReMax's baseline is scored, and never trained on.
    passed_filter: bool = False
    skipped: int = 0  # Episodes that a tool or environment failed or discarded; in validation, also unscored ones.
    split: Literal["train", "val"] = "train"

    @property
    def uid(self) -> str:
        """No other group of its split has it, even with the same row."""
        queued = self.queued
        step = self.version if self.split == "val" else queued.step
        return f"{step}.{queued.attempt}-{queued.place}" if queued.attempt else f"{step}-{queued.place}"

    @property
    def with_greedy(self) -> list[Episode]:
        return [*self.episodes, self.greedy] if self.greedy else self.episodes


def episodes_of(groups: Iterable[Group]) -> list[Episode]:
    return [episode for group in groups for episode in group.episodes]


def joined(parts: list[np.ndarray]) -> np.ndarray:
    """A single part is not copied, since a large step has tens of millions of tokens."""
    return parts[0] if len(parts) == 1 else np.concatenate(parts)
