import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verl_lite.errors import DataError

# Each file is its start, followed by 4 GiB of the repeated part.
BOMBS = {
    "text.jsonl.gz": ('{"prompt": "🕵', "x", "data.max_row_mb"),
    "items.jsonl.gz": ('{"prompt": [', "[], ", "data.max_row_mb"),
    "array.json.gz": ('[{"prompt": "', "x", "data.max_row_mb"),
    "blank.jsonl.gz": ("", "\n", "data.max_row_mb"),
    "deep.jsonl.gz": ('{"prompt": ', "[", "32 levels"),
    "text.csv.gz": ("prompt\n🕵", "x", "data.max_row_mb"),
    "cells.csv.gz": ("prompt\n", ",", "data.max_row_mb"),
    "lines.csv.gz": ('prompt\n"', "x" * 63 + "\n", "data.max_row_mb"),
}
READ_UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))
from verl_lite.config.schema import DataConfig
from verl_lite.data.files import read_files
from verl_lite.errors import DataError
for path in sys.argv[1:]:
    try:
        print(len(list(read_files([path], DataConfig()))))
    except DataError as error:
        print(error)
"""


def write(path, rows):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        path.write_text("prompt,answer\n" + "".join(f"{row['prompt']},{row['answer']}\n" for row in rows))
    else:
        path.write_text(json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows)))
    return path.read_bytes()


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_20_mb_row_is_read_unless_the_key_is_lower(load, tmp_path, name):
    answers = ["7", "1 2 " * 5_000_000 + "3", "8"]
    content = write(tmp_path / name, [{"prompt": "a", "answer": answer} for answer in answers])
    assert [prompt.ground_truth for prompt in load(content, name, answer_key="answer")] == answers
    with pytest.raises(DataError, match=r"row 2.* larger than data\.max_row_mb"):
        load(content, name, max_row_mb=19)


def test_blank_lines_count_toward_one_row_only(load):
    assert len(load("prompt\n" + ("a" + "\n" * 100) * 50, "a.csv", max_row_mb=0.001)) == 50
    with pytest.raises(DataError, match=r"row 2.* data\.max_row_mb"):
        load("prompt\na" + "\n" * 2000, "a.csv", max_row_mb=0.001)


def test_gzip_bombs_are_refused_within_2_gib(tmp_path):
    for name, (start, repeated, _) in BOMBS.items():
        mebibyte = gzip.compress(repeated.encode() * (2**20 // len(repeated)))
        (tmp_path / name).write_bytes(gzip.compress(start.encode()) + mebibyte * 4096)
    command = [sys.executable, "-c", READ_UNDER_A_CAP, *(str(tmp_path / name) for name in BOMBS)]
    messages = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    for message, (name, (_, _, limit)) in zip(messages, BOMBS.items(), strict=True):
        assert message.startswith(f"{name}, row 1") and limit in message and "memory" not in message
