"""Loads prompt files: every row is read, checked and tokenized before training starts."""

import hashlib
import json
import logging
import pickle
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from verl_lite.config.schema import DataConfig
from verl_lite.data.encoding import PromptEncoder
from verl_lite.data.files import read_files
from verl_lite.data.records import BadRow
from verl_lite.data.rows import Row, parse_row
from verl_lite.errors import DataError

logger = logging.getLogger("verl_lite")

BATCH_ROWS = 512
BATCH_CHARS = 500_000
ROWS_NAMED = 10


@dataclass(frozen=True)
class Prompt:
    ids: np.ndarray
    messages: list[dict[str, Any]]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    origin: str


class PromptSet:
    """Prompts by index. They are held pickled: that saves memory, and no caller can change one for the next."""

    def __init__(self, pickled: list[bytes]) -> None:
        self._pickled = pickled
        self.data_sources: set[str] = set()
        digest = hashlib.sha256()
        for prompt in self:
            self.data_sources.add(prompt.data_source)
            facts = [len(prompt.ids), prompt.data_source, _canonical(prompt.ground_truth)]
            digest.update(json.dumps(facts, default=str).encode() + prompt.ids.astype("<i4").tobytes())
        self.fingerprint = digest.hexdigest()

    def __len__(self) -> int:
        return len(self._pickled)

    def __getitem__(self, index: int) -> Prompt:
        prompt: Prompt = pickle.loads(self._pickled[index])
        return prompt

    def __iter__(self) -> Iterator[Prompt]:
        return map(pickle.loads, self._pickled)


@dataclass
class _Tally:
    """Counts rows, and names the first few."""

    count: int = 0
    named: list[str] = field(default_factory=list)

    def add(self, origin: str) -> None:
        self.count += 1
        if self.count <= ROWS_NAMED:
            self.named.append(origin)

    def __str__(self) -> str:
        return "; ".join(self.named) + (f"; and {self.count - ROWS_NAMED} more" if self.count > ROWS_NAMED else "")


def load_prompts(
    files: Sequence[str], config: DataConfig, tokenizer: Any, max_samples: int = -1, seed: int = 0
) -> PromptSet:
    """The usable rows of these files or globs, in order. `seed` chooses the rows that `max_samples` keeps."""
    kept: list[bytes] = []
    overlong, unanswered, longest = _Tally(), _Tally(), 0
    for prompt in _tokenized(files, config, PromptEncoder(tokenizer, config)):
        longest = max(longest, len(prompt.ids))
        if len(prompt.ids) > config.max_prompt_length:
            overlong.add(f"{prompt.origin} has {len(prompt.ids)}")
            if config.filter_overlong_prompts or config.truncation == "error":
                continue
            prompt = replace(prompt, ids=_truncate(prompt.ids, config.max_prompt_length, config.truncation))
        if prompt.ground_truth is None:
            unanswered.add(prompt.origin)
        kept.append(pickle.dumps(prompt))
    if overlong.count:
        _report_overlong(overlong, longest, len(kept), config)
    if 0 < unanswered.count < len(kept):
        logger.warning(f"{unanswered.count} of {len(kept)} prompts have no ground truth: {unanswered}.")
    if 0 < max_samples < len(kept):
        order = np.random.default_rng(seed).permutation(len(kept)) if config.shuffle else np.arange(len(kept))
        kept = [kept[index] for index in np.sort(order[:max_samples])]
    return PromptSet(kept)


def _tokenized(files: Sequence[str], config: DataConfig, encoder: PromptEncoder) -> Iterator[Prompt]:
    for batch in _rendered_batches(files, config, encoder):
        for (origin, row, _), ids in zip(batch, encoder.tokenize([text for _, _, text in batch]), strict=True):
            if not ids:
                raise DataError(f"{origin}: the prompt has no tokens. Check the tokenizer and its chat template.")
            tokens = np.array(ids, dtype=np.int32)
            yield Prompt(tokens, row.messages, row.data_source, row.ground_truth, row.extra_info, origin)


def _rendered_batches(
    files: Sequence[str], config: DataConfig, encoder: PromptEncoder
) -> Iterator[list[tuple[str, Row, str]]]:
    batch, chars = [], 0
    for place, record in read_files(files, config.prompt_key):
        try:
            row = parse_row(record, config)
            text = encoder.render(row)
        except BadRow as error:
            raise DataError(f"{place}: {error}.") from None
        batch.append((str(place), row, text))
        chars += len(text)
        if len(batch) == BATCH_ROWS or chars >= BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _truncate(ids: np.ndarray, limit: int, cut: str) -> np.ndarray:
    head = {"left": 0, "middle": limit // 2, "right": limit}[cut]
    return np.concatenate([ids[:head], ids[len(ids) - (limit - head) :]])


def _report_overlong(overlong: _Tally, longest: int, kept: int, config: DataConfig) -> None:
    subject = "1 prompt has" if overlong.count == 1 else f"{overlong.count} prompts have"
    facts = f"{subject} more tokens than data.max_prompt_length={config.max_prompt_length}: {overlong}."
    fixes = f"Set data.max_prompt_length={longest} to fit them all"
    if not config.filter_overlong_prompts and config.truncation == "error":
        raise DataError(
            f"{facts}\n{fixes}, data.filter_overlong_prompts=true to drop them, "
            "or data.truncation=left (or right, or middle) to cut them."
        )
    if not kept:
        raise DataError(f"{facts}\nFiltering leaves no prompts. {fixes}.")
    outcome = f"Dropped; {kept} remain" if config.filter_overlong_prompts else f"Truncated ({config.truncation})"
    logger.warning(f"{facts} {outcome}.")


def _canonical(value: Any) -> Any:
    """Without key order, and without the null keys that Parquet adds to make objects alike."""
    if isinstance(value, dict):
        return {str(key): _canonical(value[key]) for key in sorted(value, key=str) if value[key] is not None}
    return [_canonical(item) for item in value] if isinstance(value, list) else value
