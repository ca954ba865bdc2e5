"""Runs a model's vision tower once for each picture, and puts its features in the place of the picture's tokens."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from verl_lite.data.processor import Processor
from verl_lite.devices.transfer import to_device
from verl_lite.models.multimodal import backbone_of, towers_of
from verl_lite.models.picture_places import PlacedPictures
from verl_lite.utils.pictures import Picture
from verl_lite.utils.progress import report_progress

# In these models, the tokens of one picture all see each other.
ATTEND_BOTH_WAYS = ("gemma3",)


def why_no_pictures(model: Any) -> str | None:
    """A reason that shows without any weights, or None."""
    if not hasattr(model.base_model, "get_image_features"):
        return "it has no vision tower that can be run alone"
    if getattr(model.config.get_text_config(), "use_bidirectional_attention", None):
        return "its attention over pictures is of a kind that is not supported"
    return None


class Vision:
    """With this, the model takes one more argument: `model(input_ids=..., pictures=placed)`.

    The stock forward fills every placeholder token, so it fails on one that the model has sampled, and it cannot
    work on a rank's slice of a picture. We fill only the tokens that `pictures` names.
    """

    def __init__(self, model: Any, processor: Processor) -> None:
        self.processor = processor
        self.attends_both_ways = model.config.model_type in ATTEND_BOTH_WAYS
        self._get_features = model.base_model.get_image_features
        self._accepted = set(inspect.signature(self._get_features).parameters)
        self._towers = [model.get_submodule(name) for name in towers_of(model)]
        backbone_of(model).register_forward_pre_hook(self._before_the_layers, with_kwargs=True)

    def _before_the_layers(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        placed = kwargs.pop("pictures", None)
        if placed:
            kwargs |= self._with_pictures(kwargs["inputs_embeds"], placed)
        if torch.is_grad_enabled():
            kwargs["inputs_embeds"] = kwargs["inputs_embeds"] + self._zero_from_the_towers()
        return args, kwargs

    def _with_pictures(self, embeddings: Tensor, placed: PlacedPictures) -> dict[str, Any]:
        """The language model's arguments that the pictures change."""
        device = embeddings.device
        mine = placed.mine
        changed: dict[str, Any] = {}
        if placed.positions is not None:
            positions = to_device(placed.positions[:, mine.start : mine.stop], device)
            changed["position_ids"] = positions.view(3, *embeddings.shape[:2])

        encoded: dict[Picture, Tensor] = {}
        places = []
        features = []
        for item in placed.media:
            own = item.start + np.flatnonzero(placed.tokens[item.start : item.stop] == self.processor.token_id)
            first, last = np.searchsorted(own, [mine.start, mine.stop])
            if first == last:
                continue
            if item.picture not in encoded:
                encoded[item.picture] = self._encode(item.picture, len(own), embeddings)
            places.append(own[first:last] - mine.start)
            features.append(encoded[item.picture][:, first:last])
        if not places:
            return changed

        index = to_device(np.concatenate(places), device)
        first_level, *later_levels = torch.cat(features, 1)
        changed["inputs_embeds"] = embeddings.flatten(0, 1).index_copy(0, index, first_level).view_as(embeddings)
        if later_levels:
            is_picture = torch.zeros(len(mine), dtype=torch.bool, device=device).index_fill(0, index, True)
            changed["visual_pos_masks"] = is_picture.view(embeddings.shape[:2])
            changed["deepstack_visual_embeds"] = later_levels
        return changed

    def _encode(self, picture: Picture, tokens: int, like: Tensor) -> Tensor:
        """[level, token, hidden]. The first level replaces embeddings. Qwen3-VL adds each later one after a layer."""
        pixels = {
            name: value.to(like.device, like.dtype if value.is_floating_point() else None)
            for name, value in self.processor.pixels(picture).items()
            if name in self._accepted
        }
        output = self._get_features(**pixels, return_dict=True)
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
        features = torch.stack([_as_rows(level) for level in levels]).to(like.dtype)
        if features.shape[1] != tokens:
            raise ValueError(f"The vision tower gave {features.shape[1]} features for a picture of {tokens} tokens")
        report_progress()
        return features

    def _zero_from_the_towers(self) -> Tensor | int:
        """Gives each trained weight a gradient. Ranks reduce those that they have, and one may have had no picture."""
        weights = [weight for tower in self._towers for weight in tower.parameters() if weight.requires_grad]
        return torch.cat([weight.flatten()[:0] for weight in weights]).sum() if weights else 0


def _as_rows(features: Tensor | list[Tensor]) -> Tensor:
    """Models give a picture's features in one tensor or in several, such as one for each tile."""
    parts = [features] if isinstance(features, Tensor) else features
    return torch.cat([part.reshape(-1, part.shape[-1]) for part in parts])
