"""Rows that decode together through a model's stock forward and its own cache."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor
from torch.nn.functional import pad

from verl_lite.batch import Context
from verl_lite.devices.transfer import to_device
from verl_lite.models.picture_places import PlacedPictures, Stretch, place_pictures

# The name of a model's cache depends on the model and on the version of transformers.
CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class StaticBatch:
    """A batch that rows can leave but not join. `logits` are those of each row's next token.

    Contexts are padded on the left, and equal contexts are read once.

        batch = StaticBatch(model, [prompt, prompt, other_prompt])
        batch.keep([0, 2])
        batch.extend(np.array([next_token, other_next_token]))
    """

    def __init__(self, model: Any, contexts: list[Context]) -> None:
        self._model = model
        self._cache: dict[str, Any] = {}
        self._accepted_arguments = set(inspect.signature(model.forward).parameters)

        distinct, rows = _deduplicate(contexts)
        lengths = np.array([len(context) for context in distinct])
        is_token = np.arange(lengths.max())[::-1] < lengths[:, None]
        tokens = np.zeros(is_token.shape, np.int64)
        tokens[is_token] = np.concatenate([context.tokens for context in distinct])
        self._mask = to_device(is_token, model.device)
        self._has_padding = not is_token.all()
        self._shifts = to_device([context.shift for context in distinct], model.device)[:, None]

        stretches = []
        for context in distinct:
            stretches += [Stretch((), 0, int(lengths.max()) - len(context)), Stretch(context.media, 0, len(context))]
        self.logits = self._forward(tokens, place_pictures(tokens, stretches))
        self.keep(rows)

    def keep(self, rows: list[int]) -> None:
        """Go on with only these rows, in this order. A row may be named several times."""
        if rows == list(range(len(self.logits))):
            return
        index = to_device(rows, self.logits.device)
        for cache in self._cache.values():
            cache.reorder_cache(index)
        self.logits = self.logits[index]
        self._mask = self._mask[index]
        self._shifts = self._shifts[index]

    def extend(self, tokens: np.ndarray) -> None:
        self._mask = pad(self._mask, (0, 1), value=1)
        self.logits = self._forward(tokens[:, None])

    @property
    def cache_bytes(self) -> int:
        return _bytes_in(self._cache, seen=set())

    def _forward(self, tokens: np.ndarray, pictures: PlacedPictures | None = None) -> Tensor:
        """Pictures that shift positions also bring the positions of their own pass."""
        positions = (self._mask.cumsum(1) - 1).clamp(min=0) + self._shifts
        optional = {
            "logits_to_keep": 1,
            # Some hybrids would start their positions at 0 in every call, so those are given even without padding.
            "position_ids": positions[:, -tokens.shape[1] :],
            "attention_mask": self._mask if self._has_padding else None,
        }
        accepted: dict[str, Any] = {name: value for name, value in optional.items() if name in self._accepted_arguments}
        if pictures:
            accepted["pictures"] = pictures
        input_ids = to_device(tokens, self._model.device)
        output = self._model(input_ids=input_ids, use_cache=True, **self._cache, **accepted)
        self._cache = {name: cache for name, cache in output.items() if name in CACHE_NAMES}
        if not self._cache:
            raise NotImplementedError("This model returns no cache")
        return output.logits[:, -1].clone()  # A view would keep every position's logits.


class UncachedBatch:
    """Stands in for a `StaticBatch` of one row, where a model's cache is absent or changes its results."""

    def __init__(self, model: Any, contexts: list[Context]) -> None:
        (self._context,) = contexts
        self._model = model
        self.extend(np.empty(0, np.int64))

    def keep(self, rows: list[int]) -> None:
        pass

    def extend(self, tokens: np.ndarray) -> None:
        context = self._context.followed_by(tokens)
        self._context = context
        input_ids = to_device(context.tokens[None], self._model.device)
        pictures = place_pictures(context.tokens, [Stretch(context.media, 0, len(context))])
        output = self._model(input_ids=input_ids, use_cache=False, **({"pictures": pictures} if pictures else {}))
        self.logits = output.logits[:, -1].clone()


def _deduplicate(contexts: list[Context]) -> tuple[list[Context], list[int]]:
    """The distinct contexts, and each context's index among them."""
    distinct: list[Context] = []
    index_of: dict[bytes, int] = {}
    indices = []
    for context in contexts:
        key = context.key()
        if key not in index_of:
            index_of[key] = len(distinct)
            distinct.append(context)
        indices.append(index_of[key])
    return distinct, indices


def _bytes_in(value: Any, seen: set[int]) -> int:
    """The size of all tensors that can be reached from `value`. Each kind of cache lays its tensors out differently."""
    if id(value) in seen:
        return 0
    seen.add(id(value))
    if isinstance(value, Tensor):
        return value.nbytes
    if isinstance(value, list | tuple):
        return sum(_bytes_in(part, seen) for part in value)
    parts = value if isinstance(value, dict) else getattr(value, "__dict__", {})
    return sum(_bytes_in(part, seen) for part in parts.values())
