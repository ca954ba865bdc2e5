"""Separates a model's reply from its reasoning. What it only considered is no answer."""

from typing import Any

from verl_lite.utils.reasoning_marks import ANALYSIS_CHANNEL, FINAL_CHANNEL, MESSAGES, REASONING

MARKERS = (*REASONING.items(), (ANALYSIS_CHANNEL, FINAL_CHANNEL))
MESSAGE_MARKERS = tuple(MESSAGES.items())
PROMPT_END_TOKENS = 16


def after_reasoning(text: str) -> str:
    """What follows the last reasoning. Reasoning that is never closed runs to the end.

    >>> after_reasoning("<think>Perhaps 7.</think>No."), after_reasoning("<think>Perhaps 7.")
    ('No.', '')
    """
    for opening, closing in MARKERS:
        text = text.rpartition(closing)[2].partition(opening)[0]
    for opening, closing in MESSAGE_MARKERS:
        if opening in text:
            text = text.rpartition(opening)[2].partition(closing)[2]
    return text


class Replies:
    """Finds the reply where the text alone does not show it: the prompt opens the reasoning, or special tokens do."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        ids = {id for pair in MARKERS + MESSAGE_MARKERS for marker in pair for id in self._encode(marker)}
        self._special_ids = {id for id in ids if not tokenizer.decode([id], skip_special_tokens=True)}

    def of(self, prompt_ids: list[int], sampled_ids: list[int], text: str) -> str:
        """`text` is that of `sampled_ids`, and may lack their special tokens."""
        opened = self.opened_by(prompt_ids)
        if self._special_ids.isdisjoint(sampled_ids):
            return after_reasoning(opened + text)
        reply = after_reasoning(opened + self._tokenizer.decode(sampled_ids))
        return str(self._tokenizer.decode(self._encode(reply), skip_special_tokens=True))

    def opened_by(self, prompt_ids: list[int]) -> str:
        """The mark with which the prompt opens the reasoning, if it does."""
        prompt_end = self._tokenizer.decode(prompt_ids[-PROMPT_END_TOKENS:]).rstrip()
        return next((opening for opening, _ in MARKERS + MESSAGE_MARKERS if prompt_end.endswith(opening)), "")

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
