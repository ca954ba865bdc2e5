"""Turns a data file's bytes into text."""

import bz2
import gzip
import io
import lzma
import re
from pathlib import Path
from typing import TextIO

import chardet
import pyarrow as pa

from verl_lite.data.records import BadRow, Place, logger
from verl_lite.errors import DataError

UNPACKERS = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open, ".zst": pa.input_stream, ".lz4": pa.input_stream}
UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
# Others, such as cp1250, are never read unasked, because English text with £ or ½ is often taken for them.
CODE_PAGES = ["cp1251", "cp1252", "cp1253", "cp1254", "cp932", "cp949", "big5hkscs", "gb18030"]
CANDIDATES = ["ascii", *UNICODE, *CODE_PAGES]
SAMPLE_BYTES = 1 << 22
LONG_ASCII = re.compile(rb"(?<![\x01-\x7f])([\x01-\x7f]{48})[\x01-\x7f]+([\x01-\x7f]{48})")
UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


def open_text(path: Path, place: Place, code_page: str | None, newline: str | None) -> TextIO:
    """Bytes that do not decode are let through, so that `check_text` can name the row that holds them."""
    open_bytes = UNPACKERS.get(path.suffix.lower(), io.FileIO)
    with open_bytes(path) as file:
        sample = LONG_ASCII.sub(rb"\1\2", file.read(SAMPLE_BYTES))  # chardet weighs only the first 16 kB it is given.
    guess = chardet.detect(sample, max_bytes=SAMPLE_BYTES, include_encodings=CANDIDATES, compat_names=False)["encoding"]
    place.encoding = guess if guess in UNICODE else code_page or "utf-8"
    if guess in CODE_PAGES and not code_page and not _is_damaged_utf8(sample, guess):
        place.encoding = guess
        _refuse_if_in_doubt(path, sample, guess)
        logger.warning(f"{path} is read as {_reading(sample, guess)}. If that is wrong, set data.encoding.")
    return io.TextIOWrapper(open_bytes(path), place.encoding, errors="surrogateescape", newline=newline)


def check_text(text: str, place: Place) -> None:
    found = None if text.isascii() else UNDECODED_BYTE.search(text)
    if found:
        raise BadRow(f"the byte 0x{ord(found[0]) - 0xDC00:02X} is not {place.encoding}; mend it, or set data.encoding")


def _refuse_if_in_doubt(path: Path, sample: bytes, guess: str) -> None:
    """Any bytes make some text in one of our code pages, so the guess counts only if no other one fits better."""
    best = chardet.detect(sample, max_bytes=SAMPLE_BYTES, compat_names=False)["encoding"] or guess
    if sample.decode(best, "replace") != sample.decode(guess, "replace"):
        raise DataError(
            f"{path} is not Unicode, and may be {_reading(sample, best)} or {_reading(sample, guess)}. "
            f"Save it as UTF-8, or name its code page, as in data.encoding={best}."
        )


def _reading(sample: bytes, encoding: str) -> str:
    words = [word for word in sample.decode(encoding, "replace").split() if not word.isascii()]
    return f"{encoding} ({' '.join(words)[:60]!r})"


def _is_damaged_utf8(sample: bytes, guess: str) -> bool:
    """Most bytes are valid in a code page, so one bad character would otherwise garble all the good ones."""
    text = sample.decode("utf-8", "surrogateescape")
    bad = [found.start() for found in UNDECODED_BYTE.finditer(text)]
    good = sum(not character.isascii() for character in text) - len(bad)
    # Asian and Cyrillic text makes some valid UTF-8 by chance. Western text hardly ever does.
    return not bad or bad[-1] - bad[0] < 4 or good >= (1 if guess == "cp1252" else len(bad))
