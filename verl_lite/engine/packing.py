"""Lays a micro-batch out as one row of tokens: each prompt once, and then its responses."""

from itertools import groupby
from typing import Any

import numpy as np
import torch

from verl_lite.attention.both_ways import Block
from verl_lite.attention.kernels import Kernel
from verl_lite.attention.plan import AttentionPlan, PackedAttention, planned_inputs
from verl_lite.attention.segments import Segments
from verl_lite.attention.ulysses import SequenceGroup
from verl_lite.batch import Batch, Media
from verl_lite.batch.batch import media_of
from verl_lite.devices.transfer import to_device
from verl_lite.engine.padding import filled_slice
from verl_lite.models.picture_places import Stretch, place_pictures
from verl_lite.models.rope import LengthRule

NO_PREFIX = range(0)


class Pack:
    """This rank's slice of a packed row. The hidden state at `sources[i]` predicts the token `targets[i]`.

    Prompt p q with responses a b c and x y is fed as `p q a b x`, at positions 0 1 2 3 2.
    A last token predicts nothing, so it is left out. Without Ulysses, the slice is the whole row.
    """

    def __init__(
        self,
        batch: Batch,
        kernel: Kernel,
        group: SequenceGroup,
        device: torch.device,
        rope: LengthRule | None = None,
        both_ways: bool = False,
    ) -> None:
        """With `both_ways`, the tokens of a picture see each other."""
        self._batch = batch
        self._group = group
        row = _pack_row(batch, rope)
        row.pad_for(group.size)
        width = row.size // group.size
        my_tokens = slice(group.index * width, (group.index + 1) * width)
        tokens = np.concatenate(row.tokens)
        self._row = row
        self._my_tokens = my_tokens
        self.input_ids = to_device(tokens[None, my_tokens], device)
        self.pictures = place_pictures(tokens, row.stretches, range(my_tokens.start, my_tokens.stop))

        # A response token is this rank's target if the token that predicts it is in this rank's slice.
        all_sources = np.concatenate(row.sources)
        self._total_targets = len(all_sources)
        self._my_targets = np.flatnonzero((all_sources >= my_tokens.start) & (all_sources < my_tokens.stop))
        self._my_targets_on_device = to_device(self._my_targets, device)
        self.sources = to_device(all_sources[self._my_targets] - my_tokens.start, device)
        self.targets = to_device(batch["response_ids"].values[self._my_targets], device)

        segment_lengths = [stretch.length for stretch in row.stretches]
        segments = Segments(segment_lengths, device, row.prefixes)
        self.sequence_lengths = np.repeat(row.sequence_lengths, segment_lengths)[None, my_tokens]
        self.position_ids = segments.positions[None, my_tokens].long()
        blocks = _blocks_of(row.stretches, segments) if both_ways else []
        self.attention: AttentionPlan = PackedAttention(segments, kernel, group, blocks)

    def model_inputs(self) -> dict[str, Any]:
        return planned_inputs(self.input_ids, self.position_ids, self.attention)

    def column(self, name: str) -> torch.Tensor | None:
        """The batch's integers for each of this rank's targets, or None if the batch has no such column."""
        if name not in self._batch:
            return None
        return to_device(self._batch[name].values[self._my_targets], self.targets.device)

    def lay_out(self, per_token: list[np.ndarray | None], filler: np.ndarray) -> np.ndarray:
        """From an entry for each token of each row's sequence to one for each of this rank's tokens."""
        pieces = []
        for owner, stretch in zip(self._row.owners, self._row.stretches, strict=True):
            values = None if owner is None else per_token[owner]
            pieces.append(filled_slice(values, stretch.start, stretch.length, filler))
        return np.concatenate(pieces)[self._my_tokens]

    def assemble(self, values: torch.Tensor) -> torch.Tensor:
        """From a value for each of this rank's targets to one for each response token of the micro-batch."""
        return self._group.assemble(values, self._my_targets_on_device, self._total_targets)


class _PackedRow:
    """The whole row, as it is built. A segment is a run of tokens that see a prefix, and then themselves."""

    def __init__(self, media: list[tuple[Media, ...]]) -> None:
        self._media = media
        self.size = 0
        # Each of these five lists has an entry for each segment.
        self.tokens: list[np.ndarray] = []
        self.prefixes: list[range] = []
        self.stretches: list[Stretch] = []
        self.owners: list[int | None] = []  # A row of the batch to which the segment belongs.
        self.sequence_lengths: list[int] = []  # The length of a sequence to which the segment belongs.
        # For each response, the indices in the row of the tokens that predict it.
        self.sources: list[np.ndarray] = []

    def add_group(self, prompt: np.ndarray, responses: list[np.ndarray], rows: list[int]) -> None:
        sequence_length = len(prompt) + len(responses[0])
        if len(responses) == 1:
            tokens = np.concatenate([prompt, responses[0][:-1]])
            segment = self._add_segment(tokens, NO_PREFIX, sequence_length, rows[0])
            last_prompt_token = segment.start + len(prompt) - 1
            self.sources.append(np.arange(last_prompt_token, segment.stop))
            return
        prompt_segment = self._add_segment(prompt, NO_PREFIX, sequence_length, rows[0])
        last_prompt_token = prompt_segment.stop - 1
        for response, row in zip(responses, rows, strict=True):
            segment = self._add_segment(response[:-1], prompt_segment, sequence_length, row)
            self.sources.append(np.concatenate([[last_prompt_token], np.arange(segment.start, segment.stop)]))

    def pad_for(self, ranks: int) -> None:
        """Give each rank equally many tokens, and at least 2: a compiled layer takes any number of tokens but 1."""
        padding = max(-self.size % ranks, 2 * ranks - self.size)
        self._add_segment(np.zeros(padding, np.int64), NO_PREFIX, sequence_length=0, owner=None)

    def _add_segment(self, tokens: np.ndarray, prefix: range, sequence_length: int, owner: int | None) -> range:
        """Returns the tokens' indices in the row. An empty segment is left out."""
        segment = range(self.size, self.size + len(tokens))
        if len(tokens):
            self.tokens.append(tokens)
            self.prefixes.append(prefix)
            media = () if owner is None else self._media[owner]
            self.owners.append(owner)
            self.stretches.append(Stretch(media, len(prefix), len(tokens)))
            self.sequence_lengths.append(sequence_length)
            self.size = segment.stop
        return segment


def _pack_row(batch: Batch, rope: LengthRule | None) -> _PackedRow:
    """Adjacent responses with one `prefix` share their prompt, if it has the same rotary frequencies in each."""
    prompts = batch["prompt_ids"]
    responses = batch["response_ids"]
    rope_kinds = rope.kind(prompts.lengths + responses.lengths) if rope else np.zeros(len(batch))

    def sharing_key(index: int) -> tuple[int, int]:
        return batch["prefix"][index], rope_kinds[index]

    row = _PackedRow(media_of(batch))
    for _, group in groupby(range(len(batch)), key=sharing_key):
        indices = list(group)
        row.add_group(prompts[indices[0]], [responses[index] for index in indices], indices)
    return row


def _blocks_of(stretches: list[Stretch], segments: Segments) -> list[Block]:
    blocks = []
    for stretch, prefix, run in zip(stretches, segments.prefixes, segments.runs, strict=True):
        for item in stretch.own_media:
            in_row = item.moved(run.start - stretch.start)
            keys = np.r_[prefix.start : prefix.stop, run.start : in_row.stop]
            blocks.append(Block(in_row.start, in_row.stop, to_device(keys, segments.device)))
    return blocks
