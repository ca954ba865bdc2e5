"""Reading and writing a run's small files, so that a kill or a link harms nothing."""

import json
import math
import os
import re
import secrets
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from verl_lite.utils.checksums import checksum_of
from verl_lite.utils.jsonl import Row, parse_row

LARGEST_SUMMED = 1 << 20


def json_safe(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}


def as_lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(json_safe(record), default=str) + "\n" for record in records)


def read_lines(path: Path) -> list[tuple[bytes, Row]]:
    """Each line as it is, with its record. That is empty for half a line, which a kill can leave."""
    return [(line, parse_row(line) or {}) for line in path.read_bytes().splitlines()] if path.is_file() else []


def first_record(path: Path) -> Row:
    with suppress(OSError), path.open("rb") as file:
        return parse_row(file.readline(1 << 26)) or {}
    return {}


def write_whole(path: Path, content: str | bytes, private: bool = False, durable: bool = False) -> None:
    """A reader, or a run that was killed here, finds the old content or the new. A link is replaced, not followed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    draft.touch(0o600 if private else 0o666)
    try:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        if durable:
            flush_to_disk(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def append_lines(path: Path, lines: str) -> None:
    unshare(path)
    with path.open("a+b") as file:
        ends_mid_line = file.tell() and os.pread(file.fileno(), 1, file.tell() - 1) != b"\n"
        if ends_mid_line:  # A kill has left half a line.
            lines = "\n" + lines
        file.write(lines.encode())


def flush_to_disk(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def unshare(path: Path) -> None:
    """In a copy that was made of links, appending would change the original too."""
    if path.is_file() and (path.is_symlink() or path.stat().st_nlink > 1):
        write_whole(path, path.read_bytes())


def fingerprint(path: Path) -> str:
    """The file's checksum or, where reading it would take long, the start of that: its size."""
    size = path.stat().st_size
    return checksum_of(path) if size <= LARGEST_SUMMED else f"{size}:"


def checkpoints_in(folder: Path) -> dict[int, Path]:
    """The folder's checkpoints by step, newest first."""
    return _by_step(folder, r"global_step_(\d+)")


def dumps_in(folder: Path) -> dict[int, Path]:
    """The files that are named as a step's responses are, by step."""
    return _by_step(folder, r"(0|[1-9]\d*)\.jsonl")


def _by_step(folder: Path, pattern: str) -> dict[int, Path]:
    found = {}
    for path in folder.glob("*"):
        match = re.fullmatch(pattern, path.name)
        if match:
            found[int(match[1])] = path
    return dict(sorted(found.items(), reverse=True))
