"""Reads conversations as the episodes that they could have been: the same tokens, and the same mask.

A conversation is kept as a `Prompt`. Its `ids` are all its tokens, and its `ground_truth` lists the spans to train.
"""

import json
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from verl_lite.batch import Context
from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.config.schema import Config
from verl_lite.data.messages import PLACEHOLDER, pictures_in
from verl_lite.data.processor import processor_of
from verl_lite.data.prompts import Prompt, name_rows
from verl_lite.data.records import BadRow, Place, Record, find_key, logger, preview
from verl_lite.data.rows import Row, parse_row
from verl_lite.data.tokenize import MAX_PROMPT_CHARS
from verl_lite.errors import DataError
from verl_lite.tools.calls import Catalog, Message, Schema
from verl_lite.tools.request_template import RequestTemplate

DUMP_COLUMNS = ("prompt_ids", "response_ids", "response_mask")


class ConversationReader:
    def __init__(self, config: Config, tokenizer: Any, catalog: Catalog, stop_tokens: tuple[int, ...]) -> None:
        self._config = config
        self._settings = config.sft
        self._data = config.data.model_copy(update={"prompt_key": config.sft.messages_key})
        self._tokenizer = tokenizer
        self._catalog = catalog
        self._stop_tokens = stop_tokens
        self._template = cache(self._new_template)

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
        column = find_key(record, "score")
        if column is None:
            raise BadRow("data.min_score is set, but it has no column 'score'")
        try:
            return record[column] not in (None, "") and float(record[column]) >= self._settings.min_score
        except (TypeError, ValueError):
            raise BadRow(f"its score {preview(record[column])} is no number") from None

    def _from_dump(self, record: Record) -> tuple[Context, np.ndarray] | None:
        """A line of a run's dump has the very tokens that were sampled. They serve if the tokenizer is that run's."""
        if not all(record.get(name) for name in DUMP_COLUMNS):
            return None
        if any(PLACEHOLDER in str(message.get("content")) for message in record.get("messages") or ()):
            raise BadRow("it is a dump's line with a picture, and dumps hold no pictures")
        prompt, response, mask = (record[name] for name in DUMP_COLUMNS)
        is_known = max(prompt) < len(self._tokenizer)
        if not is_known or self._tokenizer.decode(prompt, skip_special_tokens=True) != record.get("input"):
            return None
        return Context(np.array(prompt + response, np.int32)), np.array([0] * len(prompt) + mask, bool)

    def _from_messages(self, record: Record, place: Place) -> tuple[Context, np.ndarray]:
        if {".json", ".jsonl", ".ndjson"}.isdisjoint(Path(place.file.lower()).suffixes):  # In JSON, a null is meant.
            record = self._without_added_nulls(record)
        row = self._row_of(record, place)
        messages = row.messages
        thinks = record.get(self._settings.enable_thinking_key)
        template = self._template(self._settings.enable_thinking_default if thinks is None else bool(thinks))
        schemas = _schemas_in(record.get(self._settings.tools_key)) or template.schemas_for(row)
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
            if is_last and record.get("finish_reason") == "length":  # That reply never ended.
                written = written[:-1]
            pieces.append((written, messages[at].get("weight", 1) != 0))
            if not is_last:
                following = _with_tool_names(messages[at + 1 : next_at], messages[at])
                pieces.append((template.after_reply(written[-1], following, schemas), False))
        tokens = [token for piece, _ in pieces for token in piece]
        mask = np.concatenate([np.full(len(piece), is_trained) for piece, is_trained in pieces])
        return Context(np.array(tokens, np.int32), template.media_in(tokens, messages[: turns[-1]])), mask

    def _without_added_nulls(self, record: Record) -> Record:
        """Parquet gives each call the arguments of all the others, as nulls, and each tool their parameters."""
        cleaned = {self._settings.tools_key: _without_nulls(record.get(self._settings.tools_key))}
        messages = record.get(self._settings.messages_key)
        if isinstance(messages, list) and all(isinstance(one, dict) for one in messages):
            with_calls = [one | {"tool_calls": _without_nulls(one.get("tool_calls"))} for one in messages]
            cleaned[self._settings.messages_key] = with_calls
        return record | cleaned

    def _row_of(self, record: Record, place: Place) -> Row:
        settings = self._settings
        if settings.response_key:
            prompt = _cell(record, self._config.data.prompt_key, settings.prompt_dict_keys)
            reply = _cell(record, settings.response_key, settings.response_dict_keys)
            messages = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
            record = record | {settings.messages_key: [*messages, {"role": "assistant", "content": reply}]}
        elif find_key(record, settings.messages_key) is None:
            raise BadRow(
                f"it has no column {settings.messages_key!r}, only {preview(list(record))}. Set data.messages_key, or "
                "data.prompt_key and data.response_key"
            )
        row = parse_row(record, self._data, place.folder)
        if pictures_in(message for message in row.messages if message["role"] == "assistant"):
            raise BadRow("an assistant's message holds a picture")
        return row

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


def _cell(record: Record, column: str, inner_keys: list[str] | None) -> Any:
    value: Any = record
    for name in (column, *(inner_keys or ())):
        if not isinstance(value, dict) or value.get(name) in (None, ""):
            raise BadRow(f"it has no {name!r}, only {preview(list(value) if isinstance(value, dict) else value)}")
        value = value[name]
    return value


def _schemas_in(cell: Any) -> list[Schema]:
    try:
        tools = json.loads(cell) if cell and isinstance(cell, str) else cell or []
    except ValueError:
        raise BadRow(f"its tools are not valid JSON: {preview(cell)}") from None
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise BadRow(f"its tools must be a list of schemas, not {preview(cell)}")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(item) for name, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _with_tool_names(messages: list[Message], turn: Message) -> list[Message]:
    """In an episode, each result carries the name of the tool that was called."""
    names = iter([call.get("function", call)["name"] for call in turn.get("tool_calls", ())])
    return [{"name": next(names, "tool")} | one if one["role"] == "tool" else one for one in messages]
