"""Reads a picture from any of the forms in which rows, tools and clients give one."""

import re
import string
import urllib.request
from collections.abc import Mapping
from functools import cache
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from verl_lite.config.schema import DataConfig
from verl_lite.data.cells import decode_cell
from verl_lite.data.records import BadRow, preview
from verl_lite.utils.pictures import BadPicture, Picture, bytes_of_data_url, bytes_of_image, is_an_image

PART_TYPES = ("image", "image_url", "input_image")
# The first of these that a mapping has filled holds the picture.
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")
SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")
URL_SCHEMES = ("http://", "https://")
FETCH_TIMEOUT_S = 30
SPELLED_OUT = re.compile(r"\s*(\[.*\]|\{.*\})\s*", re.DOTALL)


class PicturesAreOff(Exception):
    """A row has a picture, and `data.use_images` is not set. The pre-flight then starts again with pictures on."""


def is_a_picture_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in PART_TYPES


def source_of(value: Any) -> Any:
    """The bytes, text or Pillow image inside any mappings. None for a part that only marks a picture's place."""
    while isinstance(value, Mapping):
        sizes = [key for key in SIZE_KEYS if value.get(key)]
        if sizes:
            raise BadRow(f"a picture has its own {sizes[0]}. Set sizes for all in data.mm_processor_kwargs")
        value = next((value[key] for key in SOURCE_KEYS if value.get(key)), None)
    return value


def sources_in(cell: Any, column: str) -> list[Any]:
    """A column holds one picture or a list of them, which a CSV file spells as text."""
    if isinstance(cell, str) and SPELLED_OUT.fullmatch(cell):
        with_commas = cell if "{" in cell else cell.replace("' '", "', '").replace("'\n '", "', '")  # numpy has none.
        cell = decode_cell(with_commas, column)
    values = cell if isinstance(cell, list | tuple) else [cell]
    return [source for source in map(source_of, values) if source is not None]


def embedded_picture(source: Any, max_pixels: int) -> Picture:
    """From bytes, a data URL or a Pillow image. No file is opened and no URL is fetched."""
    if is_an_image(source):
        return Picture.of(bytes_of_image(source), max_pixels)
    if isinstance(source, str) and source.startswith("data:"):
        return Picture.of(bytes_of_data_url(source), max_pixels)
    if isinstance(source, bytes | bytearray):
        return Picture.of(bytes(source), max_pixels)
    raise BadPicture(f"must be bytes, a data URL or a Pillow image, not {preview(source)}")


def row_picture(source: Any, folder: Path | None, config: DataConfig) -> Picture:
    """`folder` is that of the data file."""
    if config.use_images is None:
        raise PicturesAreOff
    if not config.use_images:
        raise BadRow("it has a picture, but data.use_images is false")
    is_a_place = isinstance(source, Path) or (isinstance(source, str) and not source.startswith("data:"))
    try:
        if not is_a_place:
            return embedded_picture(source, config.max_image_pixels).stored(path=None)
        place = str(source).strip()
        if place.lower().startswith(URL_SCHEMES):
            if not config.allow_image_urls:
                raise BadPicture("is a URL. Download it, or set data.allow_image_urls=true")
            return _fetch(place, config.max_row_bytes, config.max_image_pixels)
        path = _find_file(place, folder)
        with path.open("rb") as file:
            return Picture.of(_read_within_limit(file, config.max_row_bytes), config.max_image_pixels).stored(path)
    except (ValueError, OSError, HTTPException) as error:
        name = preview(str(source)) if is_a_place else "in it"
        reason = error if isinstance(error, BadPicture) else f"cannot be read: {error}"
        raise BadRow(f"the picture {name} {reason}") from None


def _find_file(place: str, folder: Path | None) -> Path:
    """verl reads a relative path from the working directory, and most data sets mean their own folder."""
    path = Path(unquote(place.removeprefix("file://")) if place.startswith("file://") else place).expanduser()
    candidates = dict.fromkeys((base / path).resolve() for base in (Path.cwd(), folder or Path.cwd()))
    found = [candidate for candidate in candidates if candidate.is_file()]
    if not found:
        raise BadPicture(f"does not exist at {' or '.join(map(str, candidates))}")
    if len(found) > 1:
        raise BadPicture(f"could be {found[0]} or {found[1]}. Give its whole path")
    return found[0]


@cache
def _fetch(url: str, max_bytes: int, max_pixels: int) -> Picture:
    """Many rows may ask about one picture. As in a browser, a space or an accent in its URL is escaped."""
    with urllib.request.urlopen(quote(url, safe=string.punctuation), timeout=FETCH_TIMEOUT_S) as response:
        return Picture.of(_read_within_limit(response, max_bytes), max_pixels).stored(path=None)


def _read_within_limit(file: Any, max_bytes: int) -> bytes:
    data: bytes = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise BadPicture("is larger than data.max_row_mb allows")
    return data
