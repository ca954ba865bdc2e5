"""One episode. It knows nothing of batches, steps or the mode of training."""

from collections.abc import Awaitable, Callable
from typing import Protocol

import numpy as np

from verl_lite.data.prompts import Prompt
from verl_lite.episodes.trajectory import Ending, Trajectory
from verl_lite.rollout.interface import Completion

# From the tokens so far, and the most that may follow, to the model's turn and that turn's text.
Generate = Callable[[np.ndarray, int], Awaitable[tuple[Completion, str]]]


class World(Protocol):
    """Whatever answers the model between its turns."""

    async def respond(self, turn: Completion, text: str, room: int) -> np.ndarray | Ending:
        """Fewer than `room` tokens that lead to the next turn, or why there is none."""
        ...


async def run_episode(prompt: Prompt, generate: Generate, room: int, world: World | None = None) -> Trajectory:
    """The context only grows, by at most `room` tokens. Without a world, there is one turn."""
    context, texts = prompt.ids, []
    pieces: list[tuple[np.ndarray, ...]] = []
    while True:
        turn, text = await generate(context, room)
        texts.append(text)
        pieces.append((turn.tokens, np.ones(len(turn.tokens), bool), turn.log_probs, turn.versions))
        room -= len(turn.tokens)
        answer = await world.respond(turn, text, room) if world else turn.finish_reason
        if isinstance(answer, str):
            tokens, loss_mask, log_probs, versions = map(_joined, zip(*pieces, strict=True))
            return Trajectory(prompt, tokens, loss_mask, log_probs, versions, "\n".join(texts), answer)
        unsampled = np.zeros(len(answer), bool)
        pieces.append((answer, unsampled, unsampled.astype(np.float32), np.repeat(turn.versions[-1], len(answer))))
        context, room = np.concatenate([context, turn.tokens, answer]), room - len(answer)


def _joined(parts: tuple[np.ndarray, ...]) -> np.ndarray:
    """A single turn is not copied, since a large step has tens of millions of tokens."""
    return np.concatenate(parts) if parts[1:] else parts[0]
