"""Messages that hold pictures. Their content stays text, with `<image>` where each picture stands."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from verl_lite.data.records import Record
from verl_lite.utils.pictures import Picture

PLACEHOLDER = "<image>"
# Only a message with pictures has this key. It lists one for each placeholder, or None where that is just text.
PICTURES = "_pictures"
Part = str | Picture


def content_of(parts: Iterable[Part]) -> Record:
    """The keys of a message that say these parts."""
    text = ""
    pictures: list[Picture | None] = []
    counted = 0
    for part in parts:
        if isinstance(part, str):
            text += part
            continue
        pictures += [None] * text.count(PLACEHOLDER, counted)
        pictures.append(part)
        text += PLACEHOLDER
        counted = len(text)
    if not pictures:
        return {"content": text}
    pictures += [None] * text.count(PLACEHOLDER, counted)
    return {"content": text, PICTURES: pictures}


def parts_of(message: Record) -> list[Part]:
    if PICTURES not in message:
        return [message["content"]]
    first, *texts = message["content"].split(PLACEHOLDER)
    parts = [first]
    for picture, text in zip(message[PICTURES], texts, strict=True):
        if picture:
            parts += [picture, text]
        else:
            parts[-1] += PLACEHOLDER + text
    return [part for part in parts if part]


def with_texts_changed(message: Record, change: Callable[[str], str]) -> Record:
    return message | content_of(change(part) if isinstance(part, str) else part for part in parts_of(message))


def pictures_in(messages: Iterable[Record]) -> list[Picture]:
    return [picture for message in messages for picture in message.get(PICTURES, ()) if picture]


def with_pictures_back(messages: list[Record], pictures: list[Picture]) -> list[Record]:
    """Undoes `without_pictures` for messages that were changed since: their placeholders take the pictures in order."""
    waiting = list(pictures)
    restored = []
    for message in messages:
        parts: list[Part] = []
        for part in parts_of(message):
            for piece in re.split(f"({PLACEHOLDER})", part) if isinstance(part, str) else [part]:
                parts.append(waiting.pop(0) if waiting and piece == PLACEHOLDER else piece)
        restored.append(message | content_of(parts))
    return restored


def without_pictures(messages: Iterable[Record]) -> list[Record]:
    """For code that reads only text. The placeholders stay."""
    return [
        {key: value for key, value in message.items() if key != PICTURES} if PICTURES in message else message
        for message in messages
    ]


def with_typed_parts(message: Record, spell: Callable[[Picture], dict[str, Any]]) -> Record:
    """A message with pictures gets a list as its content, in which `spell` writes each picture."""
    if PICTURES not in message:
        return message
    parts = [{"type": "text", "text": part} if isinstance(part, str) else spell(part) for part in parts_of(message)]
    return without_pictures([message])[0] | {"content": parts}


def in_openai_form(messages: Iterable[Record]) -> list[Record]:
    def spell(picture: Picture) -> dict[str, Any]:
        return {"type": "image_url", "image_url": {"url": picture.data_url()}}

    return [with_typed_parts(message, spell) for message in messages]
