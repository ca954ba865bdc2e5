"""Turns rows into the text and the token ids that the model sees."""

import re
from typing import Any

from verl_lite.config.schema import DataConfig
from verl_lite.data.records import BadRow
from verl_lite.data.rows import Row

MAX_PROMPT_CHARS = 2_000_000  # Tokenizers need about a hundred bytes for each character.
USUAL_ROLES = {"system", "user", "assistant", "tool"}
LONE_SURROGATE = re.compile("[\ud800-\udfff]")


class PromptEncoder:
    def __init__(self, tokenizer: Any, config: DataConfig) -> None:
        self._tokenizer, self._config = tokenizer, config
        kwargs = config.apply_chat_template_kwargs
        self._template_kwargs = {"add_generation_prompt": not kwargs.get("continue_final_message"), **kwargs}
        has_template = bool(tokenizer.chat_template or kwargs.get("chat_template"))
        self.is_templated = has_template and config.use_chat_template is not False
        # A template writes its own BOS. Raw text gets one where the tokenizer would add it, and never a closing EOS.
        self._bos = tokenizer.bos_token_id
        adds_bos = tokenizer("")["input_ids"][:1] == [self._bos]
        self._prefix = [self._bos] if adds_bos and not self.is_templated else []

    def render(self, row: Row, **kwargs: Any) -> str:
        text = self._apply_template(row, self._template_kwargs | kwargs) if self.is_templated else self._raw_text(row)
        if len(text) > MAX_PROMPT_CHARS:
            raise BadRow(f"the prompt has {len(text):,} characters, and the limit is {MAX_PROMPT_CHARS:,}")
        if not text.isascii() and (found := LONE_SURROGATE.search(text)):
            raise BadRow(f"the prompt holds {found[0]!r}, which is half of a character")
        return text

    def tokenize(self, texts: list[str]) -> list[list[int]]:
        encoded = self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return [ids if ids[:1] == self._prefix else self._prefix + ids for ids in encoded["input_ids"]]

    def _raw_text(self, row: Row) -> str:
        wanted = self._config.use_chat_template
        if wanted or (wanted is None and not row.is_plain_text):
            raise BadRow(
                "the prompt needs a chat template, and the model has none. Give one in "
                "actor_rollout_ref.model.custom_chat_template, or feed raw text with data.use_chat_template=false"
            )
        return "\n".join(message["content"] for message in row.messages if message["content"])

    def _apply_template(self, row: Row, kwargs: dict[str, Any]) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(row.messages, tokenize=False, **kwargs)
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(f"the chat template failed with {type(error).__name__}: {error}") from error
        for message in row.messages:
            if message["role"] not in USUAL_ROLES and message["content"].strip() not in text:
                raise BadRow(f"the chat template drops the role {message['role']!r}; use system, user or assistant")
        return text
