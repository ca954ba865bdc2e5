"""Turns rows into the text and the token ids that the model sees."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from verl_lite.batch import Media
from verl_lite.config.schema import DataConfig
from verl_lite.data.chat import HISTORY_ROLES, Chat, dropped, lost_roles, with_marks
from verl_lite.data.messages import pictures_in
from verl_lite.data.processor import Processor
from verl_lite.data.records import BadRow, Record
from verl_lite.data.rows import Row

MAX_PROMPT_CHARS = 2_000_000  # Tokenizers need about a hundred bytes for each character.
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class PromptEncoder:
    """Renders a row with the chat template, or as raw text for a base model, and tokenizes the result."""

    def __init__(self, tokenizer: Any, config: DataConfig, processor: Processor | None = None) -> None:
        self._processor = processor
        self._tokenizer = tokenizer
        self._config = config
        self._chat = Chat(tokenizer, config.template_date)
        kwargs = config.apply_chat_template_kwargs
        self._template_kwargs = {"add_generation_prompt": not kwargs.get("continue_final_message"), **kwargs}
        has_template = bool(tokenizer.chat_template or kwargs.get("chat_template"))
        self.is_templated = has_template and config.use_chat_template is not False
        # A template writes its own BOS. Raw text gets one where the tokenizer would add it, and never a closing EOS.
        bos = tokenizer.bos_token_id
        adds_bos = tokenizer("")["input_ids"][:1] == [bos]
        self._prefix = [bos] if adds_bos and not self.is_templated else []

    def render(self, row: Row, **kwargs: Any) -> str:
        if self.is_templated:
            text = self._chat.render(row.messages, **self._template_kwargs | kwargs)
        else:
            text = self._raw_text(row)
        pictures = pictures_in(row.messages)
        if pictures:
            text = self._processor_for_pictures().expanded(text, pictures)
        if len(text) > MAX_PROMPT_CHARS:
            raise BadRow(f"the prompt has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARS:,}")
        surrogate = None if text.isascii() else LONE_SURROGATE.search(text)
        if surrogate:
            raise BadRow(f"the prompt holds {surrogate[0]!r}, which is half of a character")
        return text

    def check_history(self, row: Row, text: str) -> None:
        """Refuses a row whose earlier turns and results are not all in its rendered `text`."""
        turns = [message for message in row.messages if message["role"] in HISTORY_ROLES]
        if not (turns and self.is_templated):
            return
        calls = [call for turn in turns if not turn["content"] for call in turn.get("tool_calls", ())]
        if any(call.get("function", call)["name"] not in text for call in calls):
            raise dropped("assistant", "tool calls")
        marked = with_marks(row.messages)
        lost = lost_roles(marked, self.render(replace(row, messages=marked)))
        if lost:
            raise dropped(lost[0])

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        encoded = _token_ids(self._tokenizer, texts)
        if not self._prefix:
            return encoded
        return [ids if ids[:1] == self._prefix else self._prefix + ids for ids in encoded]

    def media_in(self, tokens: Sequence[int], messages: list[Record]) -> tuple[Media, ...]:
        """Where the pictures of these messages stand among the tokens that they were rendered to."""
        pictures = pictures_in(messages)
        return self._processor_for_pictures().media_in(tokens, pictures) if pictures else ()

    def _processor_for_pictures(self) -> Processor:
        if self._processor is None:
            raise BadRow("it holds a picture, and the run has loaded no vision tower. Set data.use_images=true")
        if not self.is_templated:
            raise BadRow("it holds a picture, which only a chat template can place")
        return self._processor

    def _raw_text(self, row: Row) -> str:
        wanted = self._config.use_chat_template
        if wanted or (wanted is None and not row.is_plain_text):
            raise BadRow(
                "the prompt needs a chat template, and the model has none. Give one in "
                "actor_rollout_ref.model.custom_chat_template, or feed raw text with data.use_chat_template=false"
            )
        return "\n".join(message["content"] for message in row.messages if message["content"])


def _token_ids(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """A batch goes straight to the backend where it can, because transformers also asks for each token's offsets."""
    options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
    if len(texts) == 1 or not _only_wraps_its_backend(tokenizer):
        return list(tokenizer(texts, **options)["input_ids"])
    tokenizer("", **options)  # This call sets the backend's truncation, padding and treatment of special tokens.
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    return [encoding.ids for encoding in encodings]


def _only_wraps_its_backend(tokenizer: Any) -> bool:
    """Whether the tokenizer is a fast one whose class adds no step of its own to encoding."""
    from transformers import PreTrainedTokenizerFast

    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return False
    steps = ("__call__", "_encode_plus", "_convert_encoding")
    return all(getattr(type(tokenizer), step, None) is getattr(PreTrainedTokenizerFast, step, None) for step in steps)
