"""The model's own processor: which tokens stand for a picture, and which pixels its tower gets."""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from verl_lite.batch import Context, Media
from verl_lite.config.schema import Config
from verl_lite.data.records import BadRow
from verl_lite.errors import ModelError
from verl_lite.utils.pictures import Picture, bytes_of_image

TRIAL_SIZE = (112, 56)  # It is not square, so that swapped axes show.


class Expansion(NamedTuple):
    """What a placeholder becomes. `features` is how many of its tokens the tower fills, which may be a `grid`."""

    text: str
    features: int
    grid: tuple[int, int] | None


class Processor:
    """`placeholder` is what a chat template writes for a picture, and `token_id` the token that takes a feature."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        from transformers import PROCESSOR_MAPPING, AutoConfig

        config = AutoConfig.from_pretrained(path, trust_remote_code=False)
        if getattr(config, "vision_config", None) is None or type(config) not in PROCESSOR_MAPPING:
            raise ValueError("it has no vision tower")
        self._stock = _without_video(PROCESSOR_MAPPING[type(config)]).from_pretrained(path)
        known = self._stock.image_processor.valid_kwargs.__annotations__
        unknown = [name for name in options if name not in known]
        if unknown:
            raise ValueError(f"data.mm_processor_kwargs has {unknown[0]}, and it takes only {', '.join(sorted(known))}")
        if options.get("do_pan_and_scan", getattr(self._stock.image_processor, "do_pan_and_scan", None)):
            raise ValueError("do_pan_and_scan is not supported. Set data.mm_processor_kwargs.do_pan_and_scan=false")
        self.options = options
        self.placeholder = str(self._stock.image_token)
        self.token_id: int = config.image_token_id
        self.chat_template: str | None = self._stock.chat_template
        self._has_grids = "mrope_section" in (getattr(config.get_text_config(), "rope_parameters", None) or {})
        self._expansions: dict[tuple[int, int], Expansion] = {}

    def expanded(self, text: str, pictures: Sequence[Picture]) -> str:
        first, *rest = text.split(self.placeholder)
        if len(rest) < len(pictures):
            raise BadRow("the chat template drops a picture. Put it in a user's message, or use another template")
        if len(rest) > len(pictures):
            raise BadRow(f"its text holds {self.placeholder}, which the model reads as one more picture")
        return first + "".join(self.expansion(one.size).text + after for one, after in zip(pictures, rest, strict=True))

    def media_in(self, tokens: Sequence[int], pictures: Sequence[Picture]) -> tuple[Media, ...]:
        """Where the pictures stand among the tokens of an `expanded` text."""
        places = np.flatnonzero(np.asarray(tokens) == self.token_id).tolist()
        expansions = [self.expansion(picture.size) for picture in pictures]
        if len(places) != sum(expansion.features for expansion in expansions):
            raise BadRow("its text holds a token that the model keeps for pictures")
        media = []
        taken = 0
        for picture, expansion in zip(pictures, expansions, strict=True):
            first = places[taken]
            taken += expansion.features
            media.append(Media(first, places[taken - 1] + 1, picture, expansion.grid))
        return tuple(media)

    def expansion(self, size: tuple[int, int]) -> Expansion:
        """A picture's tokens depend on its size alone, so the driver shows the processor a blank one."""
        if size not in self._expansions:
            from PIL import Image

            try:
                inputs = self._run(self.placeholder, Image.new("RGB", size, "white"))
            except ValueError as error:
                raise BadRow(f"the processor refuses a picture of {size[0]} x {size[1]} pixels: {error}") from None
            tokens = inputs["input_ids"][0].tolist()
            grid = None
            if self._has_grids:
                _, rows, columns = (inputs["image_grid_thw"][0] // self._stock.image_processor.merge_size).tolist()
                grid = (rows, columns)
            text = "".join(self._stock.tokenizer.batch_decode([[token] for token in tokens]))
            self._expansions[size] = Expansion(text, tokens.count(self.token_id), grid)
        return self._expansions[size]

    def pixels(self, picture: Picture) -> dict[str, Any]:
        """The arguments of the model's `get_image_features`, and perhaps more."""
        return dict(self._run(self.placeholder, picture.open()))

    def trial(self) -> tuple[Context, dict[str, Any]]:
        """Text around a picture of noise: as we hold it, and as the stock model takes it."""
        from PIL import Image

        noise = np.random.default_rng(0).integers(256, size=(7, 14, 3), dtype=np.uint8)
        image = Image.fromarray(noise).resize(TRIAL_SIZE)
        picture = Picture.of(bytes_of_image(image), max_pixels=image.width * image.height)
        opening = getattr(self._stock, "vision_start_token", "")
        closing = getattr(self._stock, "vision_end_token", "")
        inputs = self._run(f"a b {opening}{self.placeholder}{closing} a b c d e f g", image)
        tokens = inputs["input_ids"][0].numpy().astype(np.int32)
        return Context(tokens, self.media_in(tokens, [picture])), dict(inputs)

    def _run(self, text: str, image: Any) -> Any:
        options = {"add_special_tokens": False, "return_tensors": "pt", **self.options}
        return self._stock(text=[text], images=[[image]], **options)


def processor_of(config: Config, path: str | None = None) -> Processor | None:
    """That of the policy, or of the model at `path`. None for a run without pictures."""
    if not config.data.use_images:
        return None
    path = path or config.actor_rollout_ref.model.path
    try:
        return _load(path, json.dumps(config.data.mm_processor_kwargs))
    except Exception as error:  # The hub and each model's processor share no base class.
        raise ModelError(f"The run has pictures, but {path} cannot be shown any: {error}") from error


@cache
def _load(path: str, options: str) -> Processor:
    """The roles of a process share one."""
    return Processor(path, json.loads(options))


def _without_video(processor_class: Any) -> Any:
    """Video is refused, and its processor would need torchvision."""
    kept = [name for name in processor_class.get_attributes() if name != "video_processor"]
    return type(processor_class.__name__, (processor_class,), {"get_attributes": classmethod(lambda _: kept)})
