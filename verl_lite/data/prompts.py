"""Loads prompt files: every row is read, checked and tokenized before training starts."""

import hashlib
import json
import pickle
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import accumulate, compress, pairwise
from typing import Any

import numpy as np

from verl_lite.batch import Context, Media
from verl_lite.config.schema import DataConfig
from verl_lite.data.records import BadRow, logger
from verl_lite.data.row_media import refuse_lone_placeholders
from verl_lite.data.rows import Row
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.data.tokenized_rows import Records, TokenizedRow, tokenized_rows
from verl_lite.errors import DataError

ROWS_NAMED = 10
PICTURE_MARGIN = 2  # So many tokens on either side of a picture may be the marks that open and close it.
FINGERPRINT_JSON = json.JSONEncoder(default=str)


@dataclass(frozen=True)
class Prompt(Row):
    """A row with its token ids. `origin` names the file and the row, for messages. `source` is its place in a mix."""

    ids: np.ndarray
    origin: str
    media: tuple[Media, ...] = ()
    source: str = ""

    @property
    def label(self) -> str:
        """The name under which the row is validated and reported."""
        return self.data_source if self.source in ("", self.data_source) else f"{self.source}/{self.data_source}"

    @property
    def context(self) -> Context:
        return Context(self.ids, self.media)


class PromptSet:
    """The prompts of one split, by index.

    Prompts are held pickled: that saves memory, and no caller can change one for the next. Unpickling them all is
    slow, so what the pre-flight asks of the whole set is gathered as they come in.

    `fingerprint` is a hash of each prompt's tokens, pictures, data source and ground truth. Checkpoints store it, so
    the way it is made must never change.
    """

    def __init__(self, prompts: Iterable[Prompt] = ()) -> None:
        self.encodings: tuple[str, ...] = ()  # Of the files that are not UTF-8.
        self.data_sources: set[str] = set()
        self.labels: set[str] = set()
        self.rows_of: dict[str, range] = {}  # For a mix, the indices of each source's prompts.
        self.column_names: set[str] = set()  # With the keys of `extra_info`.
        self.has_plain_ground_truths = True  # No ground truth is missing, empty or converted.
        self._pickled: list[bytes] = []
        self._fill((prompt, _pickle(prompt)) for prompt in prompts)

    @classmethod
    def mixed(cls, parts: dict[str, "PromptSet"]) -> "PromptSet":
        """The sources' prompts end to end. A run with no mix has one part, with no name."""
        if "" in parts:
            return parts[""]
        whole = cls(replace(prompt, source=name) for name, part in parts.items() for prompt in part)
        whole.encodings = tuple(sorted({encoding for part in parts.values() for encoding in part.encodings}))
        ends = accumulate(map(len, parts.values()), initial=0)
        whole.rows_of = {name: range(*pair) for name, pair in zip(parts, pairwise(ends), strict=True)}
        return whole

    def select(self, indices: Iterable[int]) -> "PromptSet":
        """A set of the prompts at these indices, which shares their memory."""
        selected = PromptSet()
        selected.encodings = self.encodings
        selected._fill((self[index], self._pickled[index]) for index in indices)
        return selected

    def __len__(self) -> int:
        return len(self._pickled)

    def __getitem__(self, index: int) -> Prompt:
        return _unpickle(self._pickled[index])

    def __iter__(self) -> Iterator[Prompt]:
        return map(_unpickle, self._pickled)

    def _fill(self, entries: Iterable[tuple[Prompt, bytes]]) -> None:
        digest = hashlib.sha256()
        for prompt, pickled in entries:
            self._pickled.append(pickled)
            self.data_sources.add(prompt.data_source)
            self.labels.add(prompt.label)
            self.column_names.update(map(str, prompt.columns), map(str, prompt.extra_info))

            truth = prompt.ground_truth
            if truth in (None, "") or prompt.truth_was_changed:
                self.has_plain_ground_truths = False
            if not isinstance(truth, str):
                # The fingerprint is that of the stored value. A set, for one, may come back in another order.
                truth = _unpickle(pickled).ground_truth

            facts = [len(prompt.ids), prompt.data_source, _canonical(truth)]
            digest.update(FINGERPRINT_JSON.encode(facts).encode())
            digest.update(prompt.ids.astype("<i4").tobytes())
            for item in prompt.media:
                digest.update(item.picture.digest)
        self.fingerprint = digest.hexdigest()


def _pickle(prompt: Prompt) -> bytes:
    """Pickle is several times faster with a dict and bytes than with a dataclass and an array."""
    media = list(map(vars, prompt.media))  # Pickled as it is, each would take its picture's bytes along.
    return pickle.dumps(vars(prompt) | {"ids": prompt.ids.astype("<i4").tobytes(), "media": media})


def _unpickle(pickled: bytes) -> Prompt:
    fields = pickle.loads(pickled)
    if isinstance(fields, Prompt):  # A curriculum's state in an older checkpoint may hold a set of whole prompts.
        return fields
    fields["ids"] = np.frombuffer(fields["ids"], "<i4").copy()
    fields["media"] = tuple(Media(**item) for item in fields.get("media", ()))
    return Prompt(**fields)


@dataclass
class _Tally:
    """What all rows have shown so far, the dropped ones too."""

    overlong: list[str] = field(default_factory=list)
    longest: int = 0
    encodings: set[str] = field(default_factory=set)


def load_prompts(
    records: Records, config: DataConfig, encoder: PromptEncoder, max_samples: int = -1, seed: int = 0
) -> PromptSet:
    """The usable rows, in order. `seed` chooses the rows that `max_samples` keeps."""
    tally = _Tally()
    with closing(tokenized_rows(records, config, encoder)) as rows:
        prompts = PromptSet(_fitting_prompts(rows, config, encoder, tally))
    prompts.encodings = tuple(sorted(tally.encodings - {"utf-8", "utf-8-sig"}))

    if tally.overlong:
        _report_overlong(tally.overlong, tally.longest, len(prompts), config)
    return at_most(prompts, max_samples, config.shuffle, seed)


def at_most(prompts: PromptSet, max_samples: int, shuffle: bool, seed: int) -> PromptSet:
    if 0 < max_samples < len(prompts):
        order = np.random.default_rng(seed).permutation(len(prompts)) if shuffle else np.arange(len(prompts))
        return prompts.select(np.sort(order[:max_samples]))
    return prompts


def name_rows(origins: list[str]) -> str:
    named = "; ".join(origins[:ROWS_NAMED])
    more = len(origins) - ROWS_NAMED
    return f"{named}; and {more} more" if more > 0 else named


def _fitting_prompts(
    rows: Iterable[TokenizedRow], config: DataConfig, encoder: PromptEncoder, tally: _Tally
) -> Iterator[Prompt]:
    """Drops or truncates the rows that are longer than `data.max_prompt_length`."""
    for place, row, ids in rows:
        if not ids:
            raise DataError(f"{place}: the prompt has no tokens. Check the tokenizer and its chat template.")
        tally.encodings.add(place.encoding)
        tally.longest = max(tally.longest, len(ids))
        try:
            media = encoder.media_in(ids, row.messages)
            refuse_lone_placeholders(row.messages, config)
            if len(ids) > config.max_prompt_length:
                tally.overlong.append(f"{place} has {len(ids)}")
                if config.filter_overlong_prompts or config.truncation == "error":
                    continue
                ids = _truncate(ids, media, config.max_prompt_length, config.truncation)
                media = encoder.media_in(ids, row.messages)
        except BadRow as error:
            raise DataError(f"{place}: {error}.") from None
        yield Prompt(**vars(row), ids=np.array(ids, dtype=np.int32), origin=str(place), media=media)


def _truncate(ids: list[int], media: tuple[Media, ...], limit: int, cut: str) -> list[int]:
    """Only text is cut. Every picture stays whole."""
    is_kept = np.zeros(len(ids), bool)
    for item in media:
        is_kept[max(0, item.start - PICTURE_MARGIN) : item.stop + PICTURE_MARGIN] = True
    room = limit - int(is_kept.sum())
    if room < 0:
        raise BadRow(f"its pictures alone take {is_kept.sum()} tokens, and data.max_prompt_length is {limit}")
    text = np.flatnonzero(~is_kept)
    head = {"left": 0, "middle": room // 2, "right": room}[cut]
    tail = room - head
    is_kept[text[:head]] = True
    is_kept[text[len(text) - tail :]] = True
    return list(compress(ids, is_kept))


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
    """The value without key order, and without the null keys that Parquet adds to make objects alike."""
    if isinstance(value, dict):
        return {str(key): _canonical(value[key]) for key in sorted(value, key=str) if value[key] is not None}
    if isinstance(value, list):
        return [_canonical(item) for item in value]
    return value
