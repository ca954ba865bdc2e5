"""What an episode leaves behind, and the groups in which episodes are trained."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from verl_lite.data.prompts import Prompt
from verl_lite.reward.pool import RewardResult
from verl_lite.rollout.interface import FinishReason
from verl_lite.run.prompt_queue import Draw


@dataclass(frozen=True)
class Score:
    """`raw` is before the length penalty. Both are NaN for a response that could not be scored."""

    value: float
    raw: float
    extras: dict[str, Any]


@dataclass(eq=False)
class Trajectory:
    """Each array has an entry for every token after the prompt. Only those in `loss_mask` are trained on.

    A response that was paused for an update after its second token has the `versions` [3, 3, 4, 4].
    `reward` is the reward function's result, and `score` also counts the reward model and the length penalty.
    """

    prompt: Prompt
    tokens: np.ndarray
    loss_mask: np.ndarray
    log_probs: np.ndarray
    versions: np.ndarray
    text: str
    finish_reason: FinishReason
    reward: RewardResult | None = None
    score: Score | None = None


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

    @property
    def everything(self) -> list[Trajectory]:
        return [*self.trajectories, self.greedy] if self.greedy else self.trajectories
