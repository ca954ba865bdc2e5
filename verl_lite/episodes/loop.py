"""One episode. It knows nothing of batches, steps or the mode of training."""

from collections.abc import Awaitable, Callable

import numpy as np

from verl_lite.data.prompts import Prompt
from verl_lite.episodes.trajectory import Trajectory
from verl_lite.rollout.interface import Completion

# From the tokens so far to the model's turn, and that turn's text.
Generate = Callable[[np.ndarray], Awaitable[tuple[Completion, str]]]


async def run_episode(prompt: Prompt, generate: Generate) -> Trajectory:
    turn, text = await generate(prompt.ids)
    loss_mask = np.ones(len(turn.tokens), bool)
    return Trajectory(prompt, turn.tokens, loss_mask, turn.log_probs, turn.versions, text, turn.finish_reason)
