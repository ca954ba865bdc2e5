"""What an episode leaves behind, and the groups in which episodes are trained."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from verl_lite.data.prompts import Prompt
from verl_lite.reward.results import RewardResult
from verl_lite.rollout.interface import FinishReason
from verl_lite.run.prompt_queue import Draw
from verl_lite.tools.calls import Message

Ending = FinishReason | Literal["max_turns"]


@dataclass(frozen=True)
class Score:
    """`raw` is before the length penalty. Both are NaN for a response that could not be scored."""

    value: float
    raw: float
    extras: dict[str, Any]


@dataclass
class Interaction:
    """What went on in an episode with tools or an environment. `messages` follow the prompt's.

    `reward` is the sum of the environment's rewards, and None where there is no environment.
    """

    reward: float | None
    has_tools: bool
    messages: list[Message] = field(default_factory=list)
    turns: int = 0
    calls: int = 0
    failed_calls: int = 0
    cut_results: int = 0
    seconds: float = 0.0
    restarts: int = 0
    tool_rewards: list[float] = field(default_factory=list)
    tool_fields: dict[str, Any] = field(default_factory=dict)

    @property
    def num_turns(self) -> int:
        """As verl counts them: the prompt, the model's turns, and the rounds between them."""
        return 2 * self.turns


@dataclass(eq=False)
class Trajectory:
    """Each array has an entry for every token after the prompt. Only sampled ones are in `loss_mask` and in `text`.

    A response that was paused for an update after its second token has the `versions` [3, 3, 4, 4].
    `reward` is the reward function's result, and `score` also counts the reward model and the length penalty.
    """

    prompt: Prompt
    tokens: np.ndarray
    loss_mask: np.ndarray
    log_probs: np.ndarray
    versions: np.ndarray
    text: str
    finish_reason: Ending
    interaction: Interaction | None = None
    reward: RewardResult | None = None
    score: Score | None = None

    @property
    def messages(self) -> list[Message]:
        own = self.interaction.messages if self.interaction else [{"role": "assistant", "content": self.text}]
        return [*self.prompt.messages, *own]


@dataclass(eq=False)
class Progress:
    """How far the groups have come that go to the reward function in one call. The episodes' thread sets it."""

    generated: bool = False
    rewarded: bool = False
    cancel: Callable[[], object] = lambda: None


@dataclass(eq=False)
class Group:
    """The episodes of one prompt. `version` is that of the rollout's weights when the group was admitted."""

    draw: Draw
    version: int
    progress: Progress
    trajectories: list[Trajectory] = field(default_factory=list)
    greedy: Trajectory | None = None  # This is ReMax's baseline.
    passed_filter: bool = False
    skipped: int = 0  # Episodes that were left out because their tool or environment failed.

    @property
    def everything(self) -> list[Trajectory]:
        return [*self.trajectories, self.greedy] if self.greedy else self.trajectories
