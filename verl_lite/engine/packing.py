"""Lays a micro-batch out as one row of tokens, in which a prefix that sequences share stands once."""

from typing import Any

import numpy as np
import torch

from verl_lite.attention.both_ways import Block
from verl_lite.attention.kernels import Kernel
from verl_lite.attention.plan import AttentionPlan, PackedAttention, planned_inputs
from verl_lite.attention.segments import NO_PREFIX, Segments
from verl_lite.attention.ulysses import SequenceGroup
from verl_lite.batch import Batch
from verl_lite.batch.batch import media_of
from verl_lite.batch.prefix_tree import branches_of
from verl_lite.devices.transfer import to_device
from verl_lite.engine.padding import filled_slice
from verl_lite.engine.targets import Targets
from verl_lite.models.picture_places import Stretch, place_pictures


class Pack(Targets):
    """This rank's slice of a packed row. Without Ulysses, the slice is the whole row.

    Prompt p q with responses a b c and x y is fed as `p q a b x`, at positions 0 1 2 3 2.
    A last token predicts nothing, so it is left out.
    """

    def __init__(
        self, batch: Batch, kernel: Kernel, group: SequenceGroup, device: torch.device, both_ways: bool = False
    ) -> None:
        """With `both_ways`, the tokens of a picture see each other."""
        row = _PackedRow(batch)
        row.pad_for(group.size)
        width = row.size // group.size
        my_tokens = slice(group.index * width, (group.index + 1) * width)
        super().__init__(batch, row.sources, my_tokens, group, device)
        tokens = np.concatenate(row.tokens)
        self._row = row
        self._my_tokens = my_tokens
        self.input_ids = to_device(tokens[None, my_tokens], device)
        self.pictures = place_pictures(tokens, row.stretches, range(my_tokens.start, my_tokens.stop))

        segment_lengths = [stretch.length for stretch in row.stretches]
        segments = Segments(segment_lengths, device, row.prefixes)
        self.sequence_lengths = np.repeat(row.sequence_lengths, segment_lengths)[None, my_tokens]
        self.position_ids = segments.positions[None, my_tokens].long()
        blocks = _blocks_of(row.stretches, segments) if both_ways else []
        self.attention: AttentionPlan = PackedAttention(segments, kernel, group, blocks)

    def model_inputs(self) -> dict[str, Any]:
        return planned_inputs(self.input_ids, self.position_ids, self.attention)

    def lay_out(self, per_token: list[np.ndarray | None], filler: np.ndarray) -> np.ndarray:
        """From an entry for each token of each row's sequence to one for each of this rank's tokens."""
        pieces = []
        for owner, stretch in zip(self._row.owners, self._row.stretches, strict=True):
            values = None if owner is None else per_token[owner]
            pieces.append(filled_slice(values, stretch.start, stretch.length, filler))
        return np.concatenate(pieces)[self._my_tokens]


class _PackedRow:
    """The whole row. It has a segment for each branch of the sequences' tree."""

    def __init__(self, batch: Batch) -> None:
        self.size = 0
        # Each of these five lists has an entry for each segment.
        self.tokens: list[np.ndarray] = []
        self.prefixes: list[range] = []
        self.stretches: list[Stretch] = []
        self.owners: list[int | None] = []  # A row of the batch to which the segment belongs.
        self.sequence_lengths: list[int] = []  # The length of that row's sequence.

        prompts = batch["prompt_ids"]
        media = media_of(batch)
        sequences = [np.concatenate(pair) for pair in zip(prompts, batch["response_ids"], strict=True)]
        places = [np.empty(len(sequence) - 1, np.int64) for sequence in sequences]  # Where each token stands here.
        segments: list[range] = []
        for rows, start, stop, parent in branches_of(batch):
            owner = rows[0]
            prefix = NO_PREFIX if parent is None else segments[parent]
            stretch = Stretch(media[owner], start, stop - start)
            segment = self._add_segment(sequences[owner][start:stop], prefix, stretch, len(sequences[owner]), owner)
            segments.append(segment)
            for row in rows:
                places[row][start:stop] = np.arange(segment.start, segment.stop)
        # For each response token, the token that predicts it.
        self.sources = np.concatenate([own[len(prompt) - 1 :] for own, prompt in zip(places, prompts, strict=True)])

    def pad_for(self, ranks: int) -> None:
        """Give each rank equally many tokens, and at least 2: a compiled layer takes any number of tokens but 1."""
        padding = max(-self.size % ranks, 2 * ranks - self.size)
        if padding:
            self._add_segment(np.zeros(padding, np.int64), NO_PREFIX, Stretch((), 0, padding), 0, owner=None)

    def _add_segment(
        self, tokens: np.ndarray, prefix: range, stretch: Stretch, sequence_length: int, owner: int | None
    ) -> range:
        """Returns the tokens' indices in the row."""
        self.tokens.append(tokens)
        self.prefixes.append(prefix)
        self.stretches.append(stretch)
        self.sequence_lengths.append(sequence_length)
        self.owners.append(owner)
        self.size += len(tokens)
        return range(self.size - len(tokens), self.size)


def _blocks_of(stretches: list[Stretch], segments: Segments) -> list[Block]:
    blocks = []
    for stretch, run in zip(stretches, segments.runs, strict=True):
        for item in stretch.own_media:
            in_row = item.moved(run.start - stretch.start)
            keys = segments.keys_of(run)[: item.stop]
            blocks.append(Block(in_row.start, in_row.stop, to_device(keys, segments.device)))
    return blocks
