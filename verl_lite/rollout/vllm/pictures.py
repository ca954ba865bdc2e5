"""Gives vLLM a prompt whose pictures already have their tokens."""

from typing import Any
from weakref import WeakKeyDictionary

import torch

from verl_lite.batch import Context
from verl_lite.data.processor import Processor
from verl_lite.utils.pictures import Picture


def picture_arguments(processor: Processor, device: torch.device) -> dict[str, Any]:
    """What an engine that takes pictures is built with."""
    return {
        "skip_tokenizer_init": False,  # vLLM's processors need the tokenizer.
        "mm_processor_kwargs": processor.options,
        "mm_processor_cache_gb": 0,  # With it, vLLM's processor would not return the pixels of a picture it has seen.
        # On the device, the pixels' mean and spread are buffers, which start as dummies and which no sync brings.
        "mm_device_do_normalize": False,
        "limit_mm_per_prompt": {"video": 0, "audio": 0},
        "skip_mm_profiling": device.type == "cpu",
    }


class PictureInputs:
    """Given tokens and pictures, vLLM would expand each placeholder again, also one that the model has sampled.

    So it prepares each picture alone, and we tell it where that stands.
    """

    def __init__(self, renderer: Any, processor: Processor) -> None:
        self._renderer = renderer
        self._processor = processor
        self._prepared: WeakKeyDictionary[Picture, Any] = WeakKeyDictionary()

    def of(self, context: Context) -> Any:
        from vllm.inputs import mm_input
        from vllm.multimodal.inputs import MultiModalKwargsItems, PlaceholderRange

        ranges = []
        for item in context.media:
            takes_a_feature = context.tokens[item.start : item.stop] == self._processor.token_id
            mask = None if takes_a_feature.all() else torch.from_numpy(takes_a_feature)
            ranges.append(PlaceholderRange(offset=item.start, length=item.stop - item.start, is_embed=mask))
        return mm_input(
            prompt_token_ids=context.tokens.tolist(),
            mm_kwargs=MultiModalKwargsItems({"image": [self._pixels(item.picture) for item in context.media]}),
            mm_hashes={"image": [item.picture.digest.hex() for item in context.media]},
            mm_placeholders={"image": ranges},
        )

    def _pixels(self, picture: Picture) -> Any:
        """They are kept as long as a request holds the picture, so a group decodes it once."""
        if picture not in self._prepared:
            tokens = self._renderer.tokenizer.encode(self._processor.placeholder, add_special_tokens=False)
            prompt = {"prompt_token_ids": tokens, "multi_modal_data": {"image": [picture.open()]}}
            (rendered,) = self._renderer.render_cmpl([prompt])
            (self._prepared[picture],) = rendered["mm_kwargs"]["image"]
        return self._prepared[picture]
