"""Reads conversations as the episodes that they could have been: the same tokens, and the same mask.

A conversation is kept as a `Prompt`. Its `ids` are all its tokens, and its `ground_truth` lists the spans to train.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from verl_lite.batch import Context
from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.config.schema import Config
from verl_lite.data.lost_media import unfilled_placeholder_notice, unread_media_notice
from verl_lite.data.processor import processor_of
from verl_lite.data.prompts import Prompt, name_rows
from verl_lite.data.records import BadRow, Place, Record, logger
from verl_lite.data.row_media import refuse_lone_placeholders
from verl_lite.data.rows import Row
from verl_lite.data.tokenize import MAX_PROMPT_CHARS
from verl_lite.errors import DataError
from verl_lite.sft.rows import is_trained, read_conversation, read_dumped_tokens, read_score
from verl_lite.tools.calls import Catalog, Message
from verl_lite.tools.request_template import RequestTemplate


class ConversationReader:
    def __init__(
        self, config: Config, tokenizer: Any, catalog: Catalog, stop_tokens: tuple[int, ...], can_see: bool = False
    ) -> None:
        self._can_see = can_see
        self._has_warned_of_media = False
        self._config = config
        self._settings = config.sft
        self._data = config.data
        self._tokenizer = tokenizer
        self._catalog = catalog
        self._stop_tokens = stop_tokens
        self._template = cache(self._new_template)

    @property
    def end_tokens(self) -> tuple[int, ...]:
        """A base model's own stop token is often not the one with which its new template ends a turn."""
        return tuple(sorted(self._template(self._settings.enable_thinking_default).end_tokens))

    def read(self, records: Iterable[tuple[Place, Record]]) -> Iterator[Prompt]:
        overlong = []
        for place, record in records:
            try:
                if not self._scores_enough(record):
                    continue
                context, mask = self._from_dump(record) or self._from_messages(record, place)
                if len(context) > self._settings.max_length:
                    overlong.append(f"{place} has {len(context)}")
                    if self._data.filter_overlong_prompts:
                        continue
                    context, mask = self._truncated(context, mask)
                yield _as_prompt(context, mask, place)
            except BadRow as error:
                raise DataError(f"{place}: {error}.") from None
        if overlong:
            outcome = "dropped" if self._data.filter_overlong_prompts else "cut"
            logger.warning(
                f"Conversations with more tokens than data.max_length were {outcome}: {name_rows(overlong)}."
            )

    def _scores_enough(self, record: Record) -> bool:
        if self._settings.min_score is None:
            return True
        score = read_score(record)
        return score is not None and score >= self._settings.min_score

    def _from_dump(self, record: Record) -> tuple[Context, np.ndarray] | None:
        """A line of a run's dump has the very tokens that were sampled. They serve if the tokenizer is that run's."""
        dumped = read_dumped_tokens(record)
        if dumped is None:
            return None
        tokens = dumped.prompt + dumped.response
        if max(tokens) >= len(self._tokenizer):
            return None
        if self._tokenizer.decode(dumped.prompt, skip_special_tokens=True) != dumped.prompt_text:
            return None
        return Context(np.array(tokens, np.int32)), np.array([0] * len(dumped.prompt) + dumped.mask, bool)

    def _from_messages(self, record: Record, place: Place) -> tuple[Context, np.ndarray]:
        conversation = read_conversation(record, place, self._config)
        self._check_for_lost_media(conversation.row, place)
        messages = conversation.row.messages
        template = self._template(conversation.thinks)
        schemas = conversation.schemas or template.schemas_for(conversation.row)
        turns = [at for at, message in enumerate(messages) if message["role"] == "assistant"]
        if not turns or not turns[0]:
            raise BadRow("it has nothing to train: no assistant's message follows a prompt")

        prompt = template.whole_conversation(messages[: turns[0]], schemas, room=MAX_PROMPT_CHARS)
        if prompt is None:
            raise BadRow(f"its prompt is near or past the limit of {MAX_PROMPT_CHARS:,} characters")
        if schemas and not template.shows(schemas):
            raise BadRow(f"the chat template does not show its tools. Set {MULTI_TURN}.tool_prompt=system, or none")
        pieces = [(prompt, False)]
        for at, next_at in pairwise([*turns, len(messages)]):
            written = template.written_turn(messages[at], schemas)
            is_last = at == turns[-1]
            if is_last and conversation.was_cut_off:
                written = written[:-1]
            pieces.append((written, is_trained(messages[at])))
            if not is_last:
                following = _with_tool_names(messages[at + 1 : next_at], messages[at])
                pieces.append((template.after_reply(written[-1], following, schemas), False))
        tokens = [token for piece, _ in pieces for token in piece]
        mask = np.concatenate([np.full(len(piece), trains) for piece, trains in pieces])
        return Context(np.array(tokens, np.int32), template.media_in(tokens, messages[: turns[-1]])), mask

    def _check_for_lost_media(self, row: Row, place: Place) -> None:
        refuse_lone_placeholders(row.messages, self._data)
        if self._has_warned_of_media:
            return
        notice = unread_media_notice(row, str(place))
        if self._can_see and not self._data.use_images:
            notice = notice or unfilled_placeholder_notice(self._data, row, str(place))
        if notice:
            self._has_warned_of_media = True
            logger.warning(notice)

    def _new_template(self, thinks: bool | None) -> RequestTemplate:
        kwargs = self._data.apply_chat_template_kwargs | ({} if thinks is None else {"enable_thinking": thinks})
        data = self._data.model_copy(update={"apply_chat_template_kwargs": kwargs})
        settings = self._config.actor_rollout_ref.rollout.multi_turn
        processor = processor_of(self._config)
        return RequestTemplate(self._tokenizer, data, settings, self._catalog, self._stop_tokens, processor)

    def _truncated(self, context: Context, mask: np.ndarray) -> tuple[Context, np.ndarray]:
        limit = self._settings.max_length
        side = self._data.truncation
        if side not in ("left", "right"):
            raise BadRow(
                f"it has {len(context)} tokens, and data.max_length is {limit}. Raise that, drop such rows with "
                "data.filter_overlong_prompts=true, or cut them with data.truncation=right (or left)"
            )
        start = len(context) - limit if side == "left" else 0
        if any(item.start < start or item.stop > start + limit for item in context.media):
            raise BadRow(f"cutting it to data.max_length={limit} would cut a picture")
        media = tuple(item.moved(-start) for item in context.media)
        return Context(context.tokens[start : start + limit], media), mask[start : start + limit]


def _as_prompt(context: Context, mask: np.ndarray, place: Place) -> Prompt:
    """No token predicts the first one, and those after the last trained one are of no use."""
    edges = np.flatnonzero(np.diff(np.concatenate([[False, False], mask[1:], [False]])))
    if not len(edges):
        raise BadRow("it has nothing to train: its assistant's messages have the weight 0, or were cut off")
    media = tuple(item for item in context.media if item.stop <= edges[-1])
    spans = edges.reshape(-1, 2).tolist()
    return Prompt([], False, "", spans, {}, False, {}, context.tokens[: edges[-1]], str(place), media)


def _with_tool_names(messages: list[Message], turn: Message) -> list[Message]:
    """In an episode, each result carries the name of the tool that was called."""
    names = iter([call.get("function", call)["name"] for call in turn.get("tool_calls", ())])
    return [{"name": next(names, "tool")} | one if one["role"] == "tool" else one for one in messages]
