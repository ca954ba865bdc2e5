"""Rows that decode together through a model's stock forward and its own cache, and what a model allows of that."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from verl_lite.engine.fast_path import is_machine_fault
from verl_lite.engine.parity import REFUSALS, TOLERANCE, gap_to_stock
from verl_lite.engine.segments import to_device

# It depends on the model and on the version of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class Cohort:
    """Its contexts are padded on the left, and equal ones are read once. `logits` are those of each row's next token.

    cohort = Cohort(model, [prompt, prompt, other_prompt])
    cohort.keep([0, 2])
    cohort.extend(np.array([next_token, other_next_token]))
    """

    def __init__(self, model: Any, contexts: list[np.ndarray]) -> None:
        self._model, self._cache = model, dict[str, Any]()
        self._arguments = set(inspect.signature(model.forward).parameters)
        places: dict[bytes, int] = {}
        rows = [places.setdefault(context.tobytes(), len(places)) for context in contexts]
        distinct = list(dict(zip(rows, contexts, strict=True)).values())
        lengths = np.array([len(context) for context in distinct])
        present = np.arange(lengths.max())[::-1] < lengths[:, None]
        tokens = np.zeros(present.shape, np.int64)
        tokens[present] = np.concatenate(distinct)
        self._mask, self._pads = to_device(present, model.device), not present.all()
        self.logits = self._forward(tokens)
        self.keep(rows)

    def keep(self, rows: list[int]) -> None:
        """These rows go on, in this order. One may be named several times."""
        if rows != list(range(len(self.logits))):
            index = to_device(rows, self.logits.device)
            for cache in self._cache.values():
                cache.reorder_cache(index)
            self.logits, self._mask = self.logits[index], self._mask[index]

    def extend(self, tokens: np.ndarray) -> None:
        self._mask = pad(self._mask, (0, 1), value=1)
        self.logits = self._forward(tokens[:, None])

    @property
    def cache_bytes(self) -> int:
        return _bytes_in(self._cache, set())

    def _forward(self, tokens: np.ndarray) -> Tensor:
        """Some hybrids would start their positions at 0 in every call, so those are given even without padding."""
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        offered = {"logits_to_keep": 1, "position_ids": positions, "attention_mask": self._mask if self._pads else None}
        taken = {name: value for name, value in offered.items() if name in self._arguments}
        output = self._model(input_ids=to_device(tokens, self._model.device), use_cache=True, **self._cache, **taken)
        self._cache = {name: cache for name, cache in output.items() if name in CACHE_NAMES}
        if not self._cache:
            raise NotImplementedError("This model returns no cache, so it needs actor_rollout_ref.rollout.name=vllm")
        return output.logits[:, -1].clone()  # A view would keep every position's logits.


@dataclass(frozen=True)
class Abilities:
    """Whether rows of one length may share a cohort, and rows of any lengths. `row_bytes` is a full row's cache."""

    batches: bool
    pads: bool
    row_bytes: int


def try_cohorts(model: Any, context: int) -> Abilities:
    """A recurrent layer that ignores the mask would read the padding, and not every cache can drop a row."""
    tokens = np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=(3, min(9, context)))
    length = max(1, tokens.shape[1] - 2)
    alone = Cohort(model, [tokens[0, :length]])
    before = alone.cache_bytes
    alone.extend(tokens[0, -1:])
    row_bytes = before + (alone.cache_bytes - before) * max(0, context - length)
    batches = _is_exact(model, [tokens[0], tokens[1], tokens[1], tokens[2]])
    shorter = [row[min(cut, length - 1) :] for row, cut in zip(tokens, (0, 3, 6), strict=True)]
    return Abilities(batches, batches and _is_exact(model, [shorter[0], shorter[1], shorter[1], shorter[2]]), row_bytes)


def _is_exact(model: Any, sequences: list[np.ndarray]) -> bool:
    """The first row leaves before the last token is read."""
    try:
        cohort = Cohort(model, [sequence[:-1] for sequence in sequences])
        cohort.keep([1, 2, 3])
        cohort.extend(np.array([sequence[-1] for sequence in sequences[1:]]))
    except REFUSALS as error:
        if is_machine_fault(error):
            raise
        return False
    stock = torch.cat([Cohort(model, [sequence]).logits for sequence in sequences[1:]])
    return gap_to_stock(cohort.logits.float(), stock.float()) < TOLERANCE[model.dtype]


def _bytes_in(thing: Any, seen: set[int]) -> int:
    if id(thing) in seen:
        return 0
    seen.add(id(thing))
    if isinstance(thing, Tensor):
        return thing.nbytes
    if isinstance(thing, list | tuple):
        return sum(_bytes_in(part, seen) for part in thing)
    parts = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
    return sum(_bytes_in(part, seen) for part in parts.values())
