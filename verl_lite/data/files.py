"""Finds prompt files and streams their rows, whatever the format."""

import glob
import lzma
import os
import pickle
import re
import zlib
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq

from verl_lite.config.schema import DataConfig
from verl_lite.data.arrow import rows_of
from verl_lite.data.records import TOO_DEEP, TOO_LARGE, BadRow, Place, Record, check_nesting
from verl_lite.data.text import UNPACKERS, open_text
from verl_lite.data.text_files import read_json, read_table
from verl_lite.errors import DataError

PARQUET_SUFFIXES = (".parquet", ".pq")
SEPARATORS = {".csv": ",", ".tsv": "\t"}
SUFFIXES = (*PARQUET_SUFFIXES, ".jsonl", ".ndjson", ".json", *SEPARATORS)
BATCH_ROWS, BATCH_BYTES = 64, 4 << 20
SPLIT_NAME = re.compile(r"(?<![a-z])(train|test|val|dev)(?:ing|id|idation)?(?![a-z])")


def read_files(patterns: Sequence[str], config: DataConfig) -> Iterator[tuple[Place, Record]]:
    paths = [path for pattern in patterns for path in find_files(pattern)]
    if not paths:
        raise DataError("No prompt files are given. Set data.train_files.")
    names_differ = len({path.name for path in paths}) == len(set(paths))
    for path in paths:
        place = Place(path.name if names_differ else str(path), folder=path.parent)
        partition = _partition_columns(path)
        try:
            for record in _read_records(path, place, config):
                check_nesting(record)
                if len(pickle.dumps(record)) > config.max_row_bytes:
                    raise BadRow(TOO_LARGE)
                yield Place(**vars(place)), partition | record
                place.row += 1
        except (BadRow, RecursionError) as error:
            raise DataError(f"{place}: {error if isinstance(error, BadRow) else TOO_DEEP}.") from None
        except MemoryError:  # Parquet shows a row's size only once it is unpacked.
            raise DataError(f"{place}: it or a row soon after it fills the memory; see data.max_row_mb.") from None
        except (OSError, EOFError, ValueError, OverflowError, zlib.error, lzma.LZMAError, pa.ArrowException) as error:
            raise DataError(f"{path} cannot be read at row {place.row}: {error}") from error
        if place.row == 1:
            raise DataError(f"{path} has no rows.")


def find_files(pattern: str) -> list[Path]:
    """The files that a path, a folder or a glob stands for."""
    expanded = os.path.expanduser(pattern)
    # A file's own name may hold brackets, so it is tried before the glob.
    matches = [expanded] if os.path.exists(expanded) else sorted(glob.glob(expanded, recursive=True))
    files = [Path(match) for match in matches if not os.path.isdir(match)]
    if not files:
        files = [file for folder in matches for file in _shards(folder)]
    if not files:
        hint = " `verl-lite data gsm8k --out DIR` writes GSM8K." if "gsm8k" in pattern.lower() else ""
        raise DataError(f"No file matches {Path.cwd() / expanded}. Check data.train_files and data.val_files.{hint}")
    return files


def _shards(folder: str) -> list[Path]:
    """Hidden files are left out, and so are those that start with an underscore, which Spark keeps for itself."""
    names = sorted(name for name in glob.glob("**/*", root_dir=folder, recursive=True) if "/_" not in f"/{name}")
    names = [name for name in names if "/superseded/" not in f"/{name}"]  # A run has set these dumps aside.
    names = [name for name in names if any(suffix in SUFFIXES for suffix in Path(name.lower()).suffixes)]
    splits = {split for name in names for split in SPLIT_NAME.findall(name.lower())[-1:]}
    if len(splits) > 1:
        raise DataError(f"{folder} mixes the splits {sorted(splits)}. Name one with a glob: {folder}/**/*train*")
    paths = [Path(folder, name) for name in names]
    return [path for path in paths if path.is_file()]


def _partition_columns(path: Path) -> Record:
    """A partitioned data set keeps columns in its folders' names: data_source=openai%2Fgsm8k/part-0.parquet."""
    folders = takewhile(lambda name: "=" in name, reversed(path.parent.parts))
    pairs = [unquote(name).split("=", 1) for name in folders]
    return {column: None if value == "__HIVE_DEFAULT_PARTITION__" else value for column, value in pairs}


def _rows_at_once(metadata: pq.FileMetaData) -> int:
    """Rows with pictures inside them are read a few at a time, so that the memory does not follow their size."""
    size = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    return max(1, min(BATCH_ROWS, BATCH_BYTES * metadata.num_rows // max(1, size)))


def _read_records(path: Path, place: Place, config: DataConfig) -> Iterator[Record]:
    with path.open("rb") as raw:
        if raw.read(64).startswith(b"version https://git-lfs"):
            raise DataError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    suffix = (path.with_suffix("") if path.suffix.lower() in UNPACKERS else path).suffix.lower()
    if suffix not in SUFFIXES:
        raise DataError(f"{path} is in no format that is read. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix in PARQUET_SUFFIXES:
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as parquet:
            for batch in parquet.iter_batches(_rows_at_once(parquet.metadata), use_threads=False):
                yield from rows_of(batch)
    elif suffix in SEPARATORS:
        with open_text(path, place, config.encoding, newline="") as file:
            yield from read_table(file, place, config.max_row_bytes, SEPARATORS[suffix], config.prompt_key)
    else:
        with open_text(path, place, config.encoding, newline=None) as file:
            yield from read_json(file, place, config.max_row_bytes)
