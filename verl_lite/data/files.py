"""Finds prompt files and streams their rows, whatever the format."""

import glob
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from verl_lite.data.records import BadRow, Record, check_limits
from verl_lite.data.text_files import JsonReader, TableReader, open_text
from verl_lite.errors import DataError

PARQUET_SUFFIXES = (".parquet", ".pq")
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SEPARATORS = {".csv": ",", ".tsv": "\t"}


class Place(NamedTuple):
    """Rows count from 1. The line is shown where a header or blank lines make it differ."""

    file: str
    row: int
    line: int | None = None

    def __str__(self) -> str:
        return f"{self.file}, row {self.row}" + (f" (line {self.line})" if self.line not in (None, self.row) else "")


def read_files(patterns: Sequence[str], prompt_key: str) -> Iterator[tuple[Place, Record]]:
    paths = [path for pattern in patterns for path in _expand(pattern)]
    if not paths:
        raise DataError("No prompt files are given. Set data.train_files.")
    names_differ = len({path.name for path in paths}) == len(set(paths))
    for path in paths:
        yield from _read_file(path, path.name if names_differ else str(path), prompt_key)


def _expand(pattern: str) -> list[Path]:
    expanded = os.path.expanduser(pattern)
    # A file's own name may hold brackets, so it is tried before the glob.
    matches = [expanded] if os.path.exists(expanded) else sorted(glob.glob(expanded, recursive=True))
    if not matches:
        hint = " `verl-lite data gsm8k --out DIR` writes GSM8K." if "gsm8k" in pattern.lower() else ""
        raise DataError(
            f"No file matches {os.path.abspath(expanded)}. Check data.train_files and data.val_files.{hint}"
        )
    if not (files := [Path(match) for match in matches if not os.path.isdir(match)]):
        raise DataError(f"{matches[0]} is a folder. Name its files, or use a glob such as {matches[0]}/*.parquet.")
    return files


def _read_file(path: Path, name: str, prompt_key: str) -> Iterator[tuple[Place, Record]]:
    row, reader = 1, None
    try:
        with ExitStack() as stack:
            reader = _open_reader(path, prompt_key, stack)
            for record in reader:
                check_limits(record)
                yield Place(name, row, getattr(reader, "line", None)), record
                row += 1
    except BadRow as error:
        raise DataError(f"{Place(name, row, getattr(reader, 'line', None))}: {error}.") from None
    except (OSError, ValueError, OverflowError, pa.ArrowException) as error:
        raise DataError(f"{path} cannot be read: {error}") from error
    if row == 1:
        raise DataError(f"{path} has no rows.")


def _open_reader(path: Path, prompt_key: str, stack: ExitStack) -> Iterator[Record] | JsonReader | TableReader:
    with path.open("rb") as file:
        start = file.read(64)
    suffix = path.suffix.lower()
    if start.startswith(b"version https://git-lfs"):
        raise DataError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix in PARQUET_SUFFIXES:
        batches = stack.enter_context(pq.ParquetFile(path, buffer_size=1 << 20)).iter_batches(64, use_threads=False)
        return (record for batch in batches for record in batch.to_pylist())
    if suffix in JSON_SUFFIXES:
        return JsonReader(stack.enter_context(open_text(path)))
    if suffix in SEPARATORS:
        return TableReader(stack.enter_context(open_text(path)), SEPARATORS[suffix], prompt_key)
    known = ", ".join([*PARQUET_SUFFIXES, *JSON_SUFFIXES, *SEPARATORS])
    raise DataError(f"{path} is in no format that is read. Save it as one of {known}.")
