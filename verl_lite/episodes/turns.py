"""Runs one episode. It knows nothing of batches, steps or the mode of training."""

from functools import cache
from itertools import accumulate
from typing import Protocol

import numpy as np

from verl_lite.batch import Context
from verl_lite.data.prompts import Prompt
from verl_lite.episodes.episode import Ending, Episode, TokenSequence, joined
from verl_lite.rollout.interface import Completion, Generate
from verl_lite.workers.records import Records


class Responder(Protocol):
    """Whatever answers the model between its turns."""

    async def respond(self, turn: Completion, text: str, room: int) -> Context | Ending:
        """Fewer than `room` tokens that lead to the next turn, or why there is none."""
        ...


async def run_episode(prompt: Prompt, generate: Generate, room: int, responder: Responder | None = None) -> Episode:
    """The context only grows, by at most `room` tokens, so the episode is one sequence.

    Without a responder, there is one turn.
    """
    context = prompt.context
    pieces: list[TokenSequence] = []
    texts = []
    while True:
        turn, text = await generate(context, room)
        texts.append(text)
        pieces.append(sampled(context, turn))
        room -= len(turn.tokens)

        answer = await responder.respond(turn, text, room) if responder else turn.finish_reason
        if isinstance(answer, str):
            return Episode(prompt, [as_one_sequence(pieces)], "\n".join(texts), answer)

        if turn.records:
            turn.records.forget_routes()
        context = context.followed_by(turn.tokens)
        pieces.append(not_sampled(context, answer, like=turn))
        context = Context.joined([context, answer])
        room -= len(answer)


def sampled(context: Context, turn: Completion) -> TokenSequence:
    return TokenSequence(context, turn.tokens, _all_true(len(turn.tokens)), turn.columns, records=turn.records)


def _all_true(length: int) -> np.ndarray:
    """Responses share one array, or the driver would write a byte for every token of a step."""
    return _shared_mask(1 << length.bit_length())[:length]


@cache
def _shared_mask(length: int) -> np.ndarray:
    mask = np.ones(length, bool)
    mask.flags.writeable = False
    return mask


def not_sampled(context: Context, added: Context, like: Completion) -> TokenSequence:
    tokens = added.tokens
    columns = {name: np.zeros((len(tokens), *values.shape[1:]), values.dtype) for name, values in like.columns.items()}
    return TokenSequence(context, tokens, np.zeros(len(tokens), bool), columns, media=added.media)


def as_one_sequence(pieces: list[TokenSequence]) -> TokenSequence:
    first = pieces[0]
    if len(pieces) == 1:
        return first
    whole = Context.joined([Context(piece.tokens, piece.media) for piece in pieces])
    starts = accumulate((len(piece.tokens) for piece in pieces), initial=0)
    records = [(start, piece.records) for start, piece in zip(starts, pieces, strict=False) if piece.records]
    return TokenSequence(
        context=first.context,
        tokens=whole.tokens,
        loss_mask=joined([piece.loss_mask for piece in pieces]),
        columns={name: joined([piece.columns[name] for piece in pieces]) for name in first.columns},
        media=whole.media,
        records=Records.joined(records),
    )
