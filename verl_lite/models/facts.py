"""What the pre-flight learns of a model without loading its weights."""

import math
from dataclasses import dataclass
from typing import Any

from verl_lite.config.roles import PretrainedConfig
from verl_lite.models.sizes import ModelSizes


@dataclass(frozen=True)
class ModelFacts:
    """`fingerprint` tells models apart for resuming: a hub name, or a hash that survives moving the folder.

    `config` is the language model's, and `whole_config` the checkpoint's. Towers count only in a run with pictures.
    """

    source: PretrainedConfig
    whole_config: Any
    parameters: int
    sizes: ModelSizes
    trained_shapes: dict[str, tuple[int, ...]]
    fingerprint: str
    why_not_packed: str | None
    has_routers: bool
    fits_vllms_backend: bool
    remarks: tuple[str, ...]

    @property
    def config(self) -> Any:
        return self.whole_config.get_text_config()

    @property
    def can_see(self) -> bool:
        """Whether the checkpoint has a vision tower, in a run with pictures or without."""
        return hasattr(self.whole_config, "vision_config")

    @property
    def trained_parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.trained_shapes.values())

    @property
    def context(self) -> int | None:
        """Scaled rotary positions reach beyond the length that the config states."""
        length = getattr(self.config, "max_position_embeddings", None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        if length and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
            original_length = rope.get("original_max_position_embeddings", length)
            factor = rope.get("factor") or 1
            return max(length, int(original_length * factor))
        # Past this window, Doge's result for a token depends on how many tokens follow it.
        window = getattr(self.config, "keep_window_size", None)
        if length and window:
            return min(length, window)
        return length


@dataclass(frozen=True)
class RewardModelFacts:
    model: ModelFacts
    tokenizer: Any
    label: int
    max_length: int
    description: str
