"""Puts a row's pictures into its messages, and refuses its video and audio."""

import re
from pathlib import Path
from typing import Any

from verl_lite.config.schema import DataConfig
from verl_lite.data.messages import PLACEHOLDER, content_of, pictures_in, without_pictures
from verl_lite.data.picture_sources import row_picture, source_of
from verl_lite.data.records import BadRow, Record, find_key, plain_name

MEDIA_COLUMNS = {"image", "images", "video", "videos", "audio", "audios"}
NO_OTHER_MEDIA = "only text and pictures are supported"
PICTURE_FILE = re.compile(r"""\.(png|jpe?g|webp|gif|bmp|tiff?)(\?\S*)?['"\]}\s]*$""", re.IGNORECASE)
# An Image of `datasets` as its `to_csv` writes it, or the start of a PNG or JPEG file in base64.
PICTURE_AS_TEXT = re.compile(r"""data:image|\[?\{['"]bytes['"]:|iVBORw0KGgo|/9j/""")
MEDIA_PLACE = re.compile("<(image|video|audio)>|'type': '(image|video|audio)'")


def find_picture_column(columns: Record, prompt: Any, config: DataConfig) -> str | None:
    """The column of the row's pictures. A prompt with placeholders needs it, even if it is empty."""
    names = [name for name in columns if plain_name(str(name)) in (plain_name(config.image_key), "image")]
    filled = [name for name in names if _holds_media(columns[name], prompt) or _names_a_picture(columns, name, config)]
    if len(filled) > 1:
        raise BadRow(f"both {filled[0]!r} and {filled[1]!r} hold pictures; remove one")
    if filled:
        return filled[0]
    return names[0] if names and PLACEHOLDER in str(prompt) else None


def _holds_media(value: Any, prompt: Any) -> bool:
    if not value or value == "[]" or isinstance(value, int | float):
        return False
    # Text may be any kind of name, such as a container's. It is media only where the prompt has a place for it.
    return not isinstance(value, str) or bool(MEDIA_PLACE.search(str(prompt)))


def _names_a_picture(columns: Record, name: str, config: DataConfig) -> bool:
    """Such a row is refused for its missing placeholder, or it would train without its picture."""
    value = columns[name]
    if not isinstance(value, str):
        return False
    is_meant_for_pictures = config.use_images or plain_name(name) == plain_name(config.image_key)
    return bool(PICTURE_AS_TEXT.match(value) or (is_meant_for_pictures and PICTURE_FILE.search(value)))


def refuse_lone_placeholders(messages: list[Record], config: DataConfig) -> None:
    """In a run with pictures, a row that has a place for one and none to fill it has lost its column."""
    if config.use_images and not pictures_in(messages) and any(PLACEHOLDER in one["content"] for one in messages):
        raise BadRow(f"its prompt has {PLACEHOLDER}, but it has no picture")


def has_picture_parts(messages: list[Record]) -> bool:
    return any(isinstance(message["content"], list) for message in messages)


def with_pictures(messages: list[Record], sources: list[Any], folder: Path | None, config: DataConfig) -> list[Record]:
    """Each placeholder, and each part that holds no picture of its own, takes the column's next."""
    all_parts = [_split_at_placeholders(message["content"]) for message in messages]
    places = sum(part is None for parts in all_parts for part in parts)
    if places != len(sources):
        raise BadRow(
            f"its prompt has {places} {PLACEHOLDER}, but its column {config.image_key!r} has {len(sources)} picture(s)"
        )
    waiting = iter(sources)

    def read(part: Any) -> Any:
        if isinstance(part, str):
            return part
        return row_picture(next(waiting) if part is None else source_of(part), folder, config)

    return [message | content_of(map(read, parts)) for message, parts in zip(messages, all_parts, strict=True)]


def _split_at_placeholders(content: str | list[Any]) -> list[Any]:
    """Texts, parts that hold a picture, and None for each place of a picture from the column."""
    parts: list[Any] = []
    for part in [content] if isinstance(content, str) else content:
        if isinstance(part, str):
            parts += [None if piece == PLACEHOLDER else piece for piece in re.split(f"({PLACEHOLDER})", part)]
        else:
            parts.append(None if source_of(part) is None else part)
    return parts


def without_pixels(
    record: Record, column: str | None, sources: list[Any], messages: list[Record], config: DataConfig
) -> Record:
    """The columns go with every response to the reward function, so only a picture's path or URL stays in them."""
    columns = dict(record)
    prompt_column = find_key(record, config.prompt_key) or config.prompt_key
    if not isinstance(record[prompt_column], str) or ";base64," in record[prompt_column]:
        columns[prompt_column] = without_pictures(messages)
    if column and not all(isinstance(source, str) and not source.startswith("data:") for source in sources):
        columns[column] = None
    return columns


def refuse_other_media(columns: Record, prompt: Any, config: DataConfig) -> None:
    for name, value in columns.items():
        if plain_name(name) not in MEDIA_COLUMNS or not _holds_media(value, prompt):
            continue
        if plain_name(name) == "images":
            raise BadRow(f"its column {name!r} is filled, but data.image_key is {config.image_key!r}")
        raise BadRow(f"its column {name!r} is filled, but {NO_OTHER_MEDIA}")
