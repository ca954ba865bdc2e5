"""Loads prompt files: every row is read, checked and tokenized before training starts."""

import hashlib
import json
import pickle
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from verl_lite.config.schema import DataConfig
from verl_lite.data.records import BadRow, Place, Record, logger
from verl_lite.data.rows import Row, parse_row
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.errors import DataError

Records = Iterable[tuple[Place, Record]]
RenderedRow = tuple[Place, Row, str]
BATCH_ROWS = 512
BATCH_CHARS = 500_000
ROWS_NAMED = 10


@dataclass(frozen=True)
class Prompt(Row):
    ids: np.ndarray
    origin: str


class PromptSet:
    """Prompts by index. They are held pickled: that saves memory, and no caller can change one for the next."""

    def __init__(self, pickled: list[bytes], encodings: Iterable[str] = ()) -> None:
        self._pickled = pickled
        self.encodings = tuple(sorted(set(encodings) - {"utf-8", "utf-8-sig"}))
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


def load_prompts(
    records: Records, config: DataConfig, encoder: PromptEncoder, max_samples: int = -1, seed: int = 0
) -> PromptSet:
    """The usable rows, in order. `seed` chooses the rows that `max_samples` keeps."""
    kept, overlong, longest, encodings = [], [], 0, set()
    for batch in _rendered_batches(records, config, encoder):
        for (place, row, _), ids in zip(batch, encoder.tokenize([text for _, _, text in batch]), strict=True):
            if not ids:
                raise DataError(f"{place}: the prompt has no tokens. Check the tokenizer and its chat template.")
            encodings.add(place.encoding)
            longest = max(longest, len(ids))
            if len(ids) > config.max_prompt_length:
                overlong.append(f"{place} has {len(ids)}")
                if config.filter_overlong_prompts or config.truncation == "error":
                    continue
                ids = _truncate(ids, config.max_prompt_length, config.truncation)
            kept.append(pickle.dumps(Prompt(**vars(row), ids=np.array(ids, dtype=np.int32), origin=str(place))))
    if overlong:
        _report_overlong(overlong, longest, len(kept), config)
    if 0 < max_samples < len(kept):
        order = np.random.default_rng(seed).permutation(len(kept)) if config.shuffle else np.arange(len(kept))
        kept = [kept[index] for index in np.sort(order[:max_samples])]
    return PromptSet(kept, encodings)


def name_rows(origins: list[str]) -> str:
    more = len(origins) - ROWS_NAMED
    return "; ".join(origins[:ROWS_NAMED]) + (f"; and {more} more" if more > 0 else "")


def _rendered_batches(records: Records, config: DataConfig, encoder: PromptEncoder) -> Iterator[list[RenderedRow]]:
    batch, chars = [], 0
    for place, record in records:
        try:
            row = parse_row(record, config)
            text = encoder.render(row)
        except BadRow as error:
            raise DataError(f"{place}: {error}.") from None
        batch.append((place, row, text))
        chars += len(text)
        if len(batch) == BATCH_ROWS or chars >= BATCH_CHARS:
            yield batch
            batch, chars = [], 0
    if batch:
        yield batch


def _truncate(ids: list[int], limit: int, cut: str) -> list[int]:
    head = {"left": 0, "middle": limit // 2, "right": limit}[cut]
    return ids[:head] + ids[len(ids) - (limit - head) :]


def _report_overlong(overlong: list[str], longest: int, kept: int, config: DataConfig) -> None:
    subject = "1 prompt has" if len(overlong) == 1 else f"{len(overlong)} prompts have"
    facts = f"{subject} more tokens than data.max_prompt_length={config.max_prompt_length}: {name_rows(overlong)}."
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
