import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verl_lite.config.schema import DataConfig
from verl_lite.data import text_files
from verl_lite.data.files import read_files
from verl_lite.data.prompts import load_prompts
from verl_lite.data.records import MAX_NESTING
from verl_lite.errors import DataError

PAIRS = [("What is 3 + 4, José?", "7"), ('Say "agent";\n\nhis\tnumber 🕵', "007"), ("Half of five", "2.5")]
ROWS = [
    {"prompt": [{"role": "user", "content": text}], "data_source": "sums", "reward_model": {"ground_truth": answer}}
    for text, answer in PAIRS
]
FLAT = {"prompt_key": "question", "answer_key": "answer", "default_data_source": "sums"}


def table(header=("question", "answer"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def parquet(rows):
    sink = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), sink)
    return sink.getvalue()


def cells(spell):
    return table(ROWS[0], [(spell(row["prompt"]), "sums", spell(row["reward_model"])) for row in ROWS])


JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
VERL_FORMS = {
    "clean.parquet": parquet(ROWS),
    "upper.PARQUET": parquet(ROWS),
    "json-text.parquet": parquet([{**row, "prompt": json.dumps(row["prompt"])} for row in ROWS]),
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "joined.jsonl": b"".join(line.encode("utf-8-sig") for line in JSONL.splitlines(keepends=True)),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf16-no-bom.jsonl": JSONL.encode("utf-16-be"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "crlf-and-blanks.JSONL": JSONL.replace("\n", "\r\n \r\n"),
    "key-case.jsonl": JSONL.replace('"prompt', '"Prompt').replace('"role', '"Role').replace("ground_t", "Ground T"),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
    "packed.json.BZ2": bz2.compress(json.dumps(ROWS).encode("utf-16")),
    "packed.jsonl.xz": lzma.compress(JSONL.encode()),
    "packed.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "packed.jsonl.lz4": pa.compress(JSONL.encode(), "lz4", asbytes=True),
    "plain-strings.jsonl": [{**row, "prompt": row["prompt"][0]["content"]} for row in ROWS],
    "json-text.csv": cells(json.dumps),
    "pandas.csv": cells(repr),
    "normalized.csv": table(("prompt", "reward_model.ground_truth", "data_source"), [(*p, "sums") for p in PAIRS]),
}
FLAT_FORMS = {
    "clean.csv": table(),
    "clean.TSV": table(delimiter="\t"),
    "semicolons.csv": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";", quoting=csv.QUOTE_ALL),
    "excel-unicode.csv": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "packed.csv.gz": gzip.compress(table().encode()),
    "old-mac.csv": table().replace("\n", "\r"),
    "bom.csv": table().encode("utf-8-sig"),
    "title.csv": 'The "question bank, 2024\n,\n\n' + table(),
    "title-like-header.csv": "Question\n\n" + table(delimiter=";"),
    "header-case.csv": table((" QUESTION", "Answer ")),
    "empty-rows.csv": table(rows=[PAIRS[0], ("", ""), (), *PAIRS[1:], (" ",)]),
    "empty-columns.csv": table(("", "question", "answer", ""), [("", *pair, "") for pair in PAIRS]),
    "joined.csv": table(rows=PAIRS[:1]) + "\ufeff" + table(rows=PAIRS[1:]),
    "padded-answers.csv": table(rows=[(text, f" {answer} ") for text, answer in PAIRS]),
    "numbers.jsonl": [{"question": q, "answer": a} for (q, _), a in zip(PAIRS, [7.0, "007", 2.5], strict=True)],
}


@pytest.mark.parametrize("name", [*VERL_FORMS, *FLAT_FORMS])
def test_every_form_gives_the_prompts_of_the_clean_file(load, name):
    prompts = load(VERL_FORMS[name], name) if name in VERL_FORMS else load(FLAT_FORMS[name], name, **FLAT)
    assert [(prompt.messages[0]["content"], prompt.ground_truth) for prompt in prompts] == PAIRS
    assert prompts.fingerprint == load(ROWS).fingerprint


REFUSALS = {
    "latin.csv": (
        "prompt\nfine\nJosé\n".encode("cp1252"),
        r"row 2 \(line 3\): the byte 0xE9 is not utf-8.*data.encoding",
    ),
    "latin.jsonl": ('{"prompt": "a"}\n{"prompt": "é"}'.encode("cp1252"), "row 2: the byte 0xE9"),
    "broken.jsonl": ('{"prompt": "a"}\n\n{"prompt": b}\n', r"row 2 \(line 3\): it is not valid JSON"),
    "cut.jsonl": ('{"prompt": "a"}\n{"prompt": "b', "row 2: it is not valid JSON: Unterminated string"),
    "cut.json": ('[{"prompt": "a"},', "cut short"),
    "strings.json": ('["a"]', "row 1: a JSON object .* is expected"),
    "comma.csv": ("prompt,answer\nsum 1, 2,3\n", r"row 1 \(line 2\): it has 3 cells and the header has 2"),
    "short.csv": ("prompt,answer\nfirst\nsecond,3\n", "row 1 .* it has 1 cells"),
    "quote.csv": ('prompt,answer\na,1\n"b,2\nc,3\n', r"row 2 \(line 3\): its quotes do not pair up"),
    "stray.tsv": ('prompt\tanswer\n"To be\t1\nor not\t2\nsix feet 2"\t3\n', "row 1 .* two quotes join 3 lines"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "cannot be read"),
    "damaged.jsonl.gz": (gzip.compress(b"{}")[:10] + b"\xff" * 30, "cannot be read"),
    "plain.jsonl.xz": (JSONL, "cannot be read"),
    "plain.jsonl.zst": (JSONL, "cannot be read"),
    "twice.csv": ("prompt,prompt\na,b\n", "names 'prompt' twice"),
    "two-cases.csv": ("Prompt,PROMPT\na,b\n", "both 'Prompt' and 'PROMPT'"),
    "other.csv": ("question,answer\na,1\n", "question,answer.*data.prompt_key"),
    "header-only.csv": ("prompt,answer\n", "has no rows"),
    "empty.csv": ("", "has no rows"),
    "empty.jsonl": ("\n", "has no rows"),
    "cut.parquet": (parquet(ROWS)[:-20], "cannot be read"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "book.xlsx": (b"PK", "Save it as one of .parquet"),
    "deep.jsonl": ('{"prompt": "a", "x": ' + "[" * 40 + "]" * 40 + "}", f"row 1: .* {MAX_NESTING} levels"),
    "deeper.jsonl": ('{"prompt": ' + "[" * 200_000, f"row 1: .* {MAX_NESTING} levels"),
    "deep-cell.csv": ("prompt,extra_info\na," + "[" * 100_000, f"row 1 .* {MAX_NESTING} levels"),
}


@pytest.mark.parametrize("name", REFUSALS)
def test_a_refusal_names_file_row_and_cause(load, name):
    content, cause = REFUSALS[name]
    with pytest.raises(DataError, match=f"{name}.*{cause}"):
        load(content, name)


def test_json_may_be_cut_anywhere_by_the_read_buffer(tmp_path, monkeypatch):
    rows = [{"prompt": "a🕵\n", "values": [True, None, -1.5e-7, float("-inf")], "index": i} for i in range(3)]
    (tmp_path / "a.json").write_text(json.dumps(rows, indent=1))
    for chunk in range(1, 150):
        monkeypatch.setattr(text_files, "CHUNK_CHARS", chunk)
        read = list(read_files([str(tmp_path / "a.json")], DataConfig()))
        assert [(place.line, record) for place, record in read] == list(zip([2, 12, 22], rows, strict=True))


def test_a_json_array_is_streamed(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "x" * 4000}] * 8000))
    tracemalloc.start()
    try:
        assert sum(1 for _ in read_files([str(tmp_path / "a.json")], DataConfig())) == 8000
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_lists_globs_and_home(tmp_path, monkeypatch, chat_encoder):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ["b/train.csv", "a/train.csv", "set [1].csv"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(f"prompt\n{name}\n")
    prompts = load_prompts(read_files(["~/set [1].csv", "~/*/train.csv"], DataConfig()), DataConfig(), chat_encoder)
    assert [prompt.messages[0]["content"] for prompt in prompts] == ["set [1].csv", "a/train.csv", "b/train.csv"]
    assert prompts[2].origin == f"{tmp_path}/b/train.csv, row 1 (line 2)"
    with pytest.raises(DataError, match=r"No file matches .*\*\.parquet"):
        load_prompts(read_files(["~/*.parquet"], DataConfig()), DataConfig(), chat_encoder)


def texts(prompts):
    return [prompt.messages[0]["content"] for prompt in prompts]


def test_a_folder_stands_for_its_shards(tmp_path, chat_encoder):
    folder = tmp_path / "set [1]"
    shards = {"a/0.jsonl": b'{"prompt": "a"}', "b.jsonl.gz": gzip.compress(b'{"prompt": "b"}'), "c.csv": b"prompt\nc"}
    clutter = dict.fromkeys(["README.md", "_SUCCESS", "_temporary/0.jsonl", ".cache/0.jsonl", "._c.csv"], b"?")
    folder.mkdir()
    with pytest.raises(DataError, match="No file matches"):
        load_prompts(read_files([str(folder)], DataConfig()), DataConfig(), chat_encoder)
    for name, content in (shards | clutter).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    assert texts(load_prompts(read_files([str(folder)], DataConfig()), DataConfig(), chat_encoder)) == ["a", "b", "c"]


@pytest.mark.parametrize("names", [("train.csv", "test.csv"), ("train/0.csv", "validation/0.csv")])
def test_a_folder_with_two_splits_is_refused(tmp_path, chat_encoder, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("prompt\na\n")
    with pytest.raises(DataError, match=r"mixes the splits .*'train'"):
        load_prompts(read_files([str(tmp_path)], DataConfig()), DataConfig(), chat_encoder)


@pytest.mark.parametrize("pattern", ["", "*", "**/*.parquet"])
def test_partitioned_parquet_keeps_its_columns(tmp_path, chat_encoder, pattern):
    rows = {"prompt": ["a", "b", "c"], "data_source": ["openai/gsm8k", "a+b=c", None], "level": ["007", "1", "2"]}
    pq.write_to_dataset(pa.table(rows), tmp_path, partition_cols=["data_source", "level"])
    prompts = load_prompts(read_files([str(tmp_path / pattern)], DataConfig()), DataConfig(), chat_encoder)
    read = sorted((prompt.messages[0]["content"], prompt.data_source, prompt.extra_info["level"]) for prompt in prompts)
    assert read == [("a", "openai/gsm8k", "007"), ("b", "a+b=c", "1"), ("c", "default", "2")]


@pytest.mark.parametrize(
    "rows", [["a | prompt | b", "c"], ["prompt|answer"], ["Rate a | prompt | b", "P(A|B)"], ["|x|", "|y|"]]
)
def test_bars_in_a_one_column_table_are_text(load, rows):
    assert texts(load("\n".join(["prompt", *rows]), "one.csv")) == rows


def test_quotes_inside_tsv_cells_are_text(load):
    assert texts(load('prompt\tanswer\nA 5" nail\t1\nA 6" nail\t2\n', "a.tsv")) == ['A 5" nail', 'A 6" nail']


def test_quotes_that_join_lines_of_a_one_column_tsv_are_reported(load, caplog):
    assert texts(load('prompt\n"a\nb"\nc\n', "a.tsv")) == ["a\nb", "c"]
    (notice,) = caplog.messages
    assert "a.tsv has quotes that join lines" in notice


def test_line_ends_in_a_cell_stay_as_typed_or_are_reported(load, caplog):
    assert texts(load('prompt,answer\n"a\r\nb\rc",1\n', "unix.csv")) == ["a\r\nb\rc"]
    assert texts(load('prompt,answer\r\n"a\nb",1\r\n', "excel.csv")) == ["a\nb"]
    assert not caplog.messages
    assert texts(load('prompt,answer\r\n"a\r\nb",1\r\n"c\r\nd",2\r\n', "converted.csv")) == ["a\nb", "c\nd"]
    (notice,) = caplog.messages
    assert r"converted.csv has '\r\n' inside cells" in notice
