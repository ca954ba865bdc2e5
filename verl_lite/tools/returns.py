"""What a tool may return, and how that becomes text, a reward and metrics. This runs in a supervised process."""

import dataclasses
import json
import numbers
import reprlib
from collections.abc import AsyncIterator, Iterator, Mapping, MappingView, Set
from enum import Enum
from typing import Any

from pydantic import BaseModel

from verl_lite.data.picture_sources import embedded_picture, is_a_picture_part, source_of
from verl_lite.data.records import BadRow
from verl_lite.reward.results import plain, plain_text
from verl_lite.utils.pictures import BadPicture, Picture, is_an_image

LARGEST_METRIC = 3e38  # Loggers store fp32.


class BadReturnError(Exception):
    """The user's code returned what it may not. That is its author's to mend, so the model is not told."""


@dataclasses.dataclass(frozen=True)
class Returned:
    """The parts of a tool's result, as the tool gave them."""

    response: Any
    reward: Any = None
    metrics: Any = None


def is_number(value: Any) -> bool:
    """numpy's and torch's numbers count too, and so does an array that holds just one."""
    value = _unwrapped(value)
    return not isinstance(value, str | list) and hasattr(value, "__float__")


def is_a_rewarded_response(result: tuple[Any, ...]) -> bool:
    """("right", 1) is one. A pair of numbers, or of strings, is a response itself."""
    return len(result) > 1 and not is_number(result[0]) and (result[1] is None or is_number(result[1]))


def reward_of(value: Any) -> float:
    number = 0 if value is None else plain(_unwrapped(value))
    if not isinstance(number, int | float):
        raise BadReturnError(f"it returned the reward {reprlib.repr(value)}, which is not a finite number")
    return float(number)


def metrics_of(value: Any) -> dict[str, float]:
    """Only numbers can be logged."""
    if value and not isinstance(value, Mapping):
        raise BadReturnError(
            f"a tuple is (response, reward, metrics), and {reprlib.repr(value)} is no dict of metrics. "
            "To show several values to the model, return a list"
        )
    found = {name: one for name, one in plain(value or {}).items() if isinstance(one, int | float)}
    return {name: float(number) for name, number in found.items() if abs(number) <= LARGEST_METRIC}


def picture_of(source: Any, max_pixels: int | None) -> Picture:
    """`max_pixels` is None in a run that takes no pictures."""
    if max_pixels is None:
        raise BadReturnError("it returned a picture. With a vision model, set data.use_images=true")
    try:
        return embedded_picture(source_of(source), max_pixels)
    except (BadPicture, BadRow) as error:
        raise BadReturnError(f"it returned a picture that {error}") from None


def is_a_picture(value: Any) -> bool:
    """A Pillow image, or a typed part that holds its data. Any other mapping is a result to be shown as JSON."""
    if not is_a_picture_part(value):
        return is_an_image(value)
    source = source_of(value)
    return source.startswith("data:") if isinstance(source, str) else isinstance(source, bytes) or is_an_image(source)


def split_off_pictures(response: Any) -> tuple[Any, list[Any]]:
    """The part of a tool's response that becomes text, and its pictures."""
    if hasattr(response, "text") and hasattr(response, "image"):  # This is verl's ToolResponse.
        if getattr(response, "video", None):
            raise BadReturnError("it returned a video, but only text and pictures are supported")
        return response.text or "", list(response.image or ())
    items = response if isinstance(response, list | tuple) else [response]
    pictures = list(filter(is_a_picture, items))
    if not pictures:
        return response, []
    return "\n".join(text_of(item) for item in items if not is_a_picture(item)), pictures


def text_of(response: Any) -> str:
    data = response if isinstance(response, numbers.Number) else _as_data(response)
    return json.dumps(data, ensure_ascii=False, default=plain) if isinstance(data, dict | list) else str(data)


def _as_data(value: Any) -> Any:
    """Containers become lists and dicts. Any other object must have a text of its own, and not just an address."""
    if hasattr(value, "to_string") and hasattr(value, "iloc"):  # pandas' `str` leaves out most rows of a long table.
        return value.to_string()
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Enum):
        return _as_data(value.value)
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, bytes | bytearray):
        return value.decode(errors="backslashreplace")
    if isinstance(value, Mapping):
        return {plain_text(_as_data(name)): _as_data(item) for name, item in value.items()}
    if isinstance(value, list | tuple | MappingView):
        return [_as_data(item) for item in value]  # type: ignore[union-attr]
    if isinstance(value, Set):
        return sorted(map(_as_data, value), key=str)  # A set's own order differs from process to process.
    if isinstance(value, Iterator | AsyncIterator):
        raise BadReturnError(f"it returned a {type(value).__name__}. Join its items into text, or put them in a list")
    if is_an_image(value):
        raise BadReturnError("it returned a picture inside other data. Return it alone, or in a list beside text")
    kind: Any = type(value)
    if isinstance(value, BaseModel) and kind.__str__ is BaseModel.__str__:
        return _as_data(value.model_dump())
    if dataclasses.is_dataclass(value) and kind.__str__ is object.__str__:
        return {field.name: _as_data(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if kind.__str__ is object.__str__ and kind.__repr__ is object.__repr__:
        raise BadReturnError(
            f"it returned a {kind.__name__}, which has no text. Return text, a number, a list or a dict"
        )
    return value


def _unwrapped(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        return value
    value = value.tolist()
    while isinstance(value, list) and len(value) == 1:
        value = value[0]
    return value
