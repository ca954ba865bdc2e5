"""Rotary positions whose frequencies depend on a sequence's length: `longrope`, as in Phi-3, and `dynamic`.

transformers takes that length from the longest row of a batch. Here each token has the length of its own sequence.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class LengthRule:
    """Up to `threshold` tokens, all sequences have the same frequencies. Beyond it, `dynamic` ones change with each."""

    threshold: int
    is_dynamic: bool

    @classmethod
    def of(cls, config: Any) -> "LengthRule | None":
        rope = getattr(config, "rope_parameters", None) or {}
        per_layer_kind = [value for value in rope.values() if isinstance(value, dict)]
        for parameters in [rope, *per_layer_kind]:
            if parameters.get("rope_type") == "longrope":
                return cls(parameters["original_max_position_embeddings"], is_dynamic=False)
            if parameters.get("rope_type") == "dynamic":
                return cls(config.max_position_embeddings, is_dynamic=True)
        return None

    def kind(self, length: Any) -> Any:
        """The shortest length with the same frequencies, or 0 for a short one. `length` is a number or an array."""
        long_kind = length if self.is_dynamic else self.threshold + 1
        # A product serves numbers, arrays and tensors alike, where an `if` or a `where` would not.
        return (length > self.threshold) * long_kind


class Rotary:
    """Wraps a model's rotary modules. While `lengths` is set, it is each token's, in the shape of `position_ids`."""

    def __init__(self, model: Any) -> None:
        self.rule = LengthRule.of(model.config.get_text_config())
        self.lengths: Tensor | None = None
        if self.rule is None:
            return
        for module in model.modules():
            if "Rotary" in type(module).__name__:
                module.forward = partial(self._forward, module.forward)

    def _forward(self, stock: Callable[..., Any], x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Any:
        if self.rule is None or self.lengths is None:
            return stock(x, position_ids, *args, **kwargs)
        kinds = self.rule.kind(self.lengths)
        # With only two kinds, nothing has to be read from the device, so a decode step can be captured.
        present_kinds = [0, self.rule.threshold + 1]
        if self.rule.is_dynamic:
            present_kinds = kinds.unique().tolist()
        if position_ids.ndim == 2:
            position_ids = position_ids.expand_as(kinds)

        tables: list[Tensor] = []
        for kind in present_kinds:
            has_kind = kinds == kind
            if self.rule.is_dynamic:  # The stock module remembers its longest sequence until it sees a short one.
                stock(x, torch.zeros_like(position_ids[..., :1]), *args, **kwargs)
            # One more position, at the end of such a sequence, makes the stock module choose its frequencies.
            positions = pad(position_ids * has_kind, (0, 1), value=max(0, kind - 1))
            new_tables = [table[..., :-1, :] for table in stock(x, positions, *args, **kwargs)]
            old_tables = tables or new_tables
            tables = [
                torch.where(has_kind[..., None], new, old) for new, old in zip(new_tables, old_tables, strict=True)
            ]
        return tuple(tables)
