"""Notices a row that probably means a picture, and that the model will see as text alone."""

import mimetypes
from typing import Any

from verl_lite.config.schema import DataConfig
from verl_lite.data.messages import PLACEHOLDER, pictures_in
from verl_lite.data.records import plain_name
from verl_lite.data.row_media import MEDIA_COLUMNS
from verl_lite.data.rows import Row


def unfilled_placeholder_notice(config: DataConfig, row: Row, origin: str) -> str | None:
    if not any(PLACEHOLDER in message["content"] for message in row.messages):
        return None
    return (
        f"{origin} has {PLACEHOLDER} in its prompt, but no row has a picture in data.image_key={config.image_key}, "
        f"so the model sees only text. The columns are {list(row.columns)}."
    )


def unread_media_notice(row: Row, origin: str) -> str | None:
    cells = row.extra_info if pictures_in(row.messages) else row.columns | row.extra_info
    if not any(_names_a_media_file(name, value) for name, value in cells.items()):
        return None
    return (
        f"{origin} names an image, video or audio file, but the model sees only the prompt's text. "
        f"A picture needs {PLACEHOLDER} in the prompt."
    )


def _names_a_media_file(column: Any, value: Any) -> bool:
    if not isinstance(value, str) or plain_name(str(column)) not in MEDIA_COLUMNS:
        return False
    file_name = f"/{value}".partition("?")[0].rstrip("]}'\"")  # The cell may hold a URL, or a list of names as text.
    mime_type = mimetypes.guess_type(file_name)[0] or ""
    return mime_type.startswith(("image/", "video/", "audio/"))
