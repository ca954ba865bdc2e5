import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verl_lite.config.schema import DataConfig
from verl_lite.data.files import read_files
from verl_lite.data.prompts import load_prompts
from verl_lite.data.public_sets import PUBLIC_SETS, write_public_set
from verl_lite.errors import DataError

ORIGINALS = Path(__file__).resolve().parents[3] / "shared" / "data" / "gsm8k"
ROW = {"question": "What is 600 + 600?", "answer": "600 + 600 = 1200\n#### 1,200"}


def test_the_written_rows_load_as_prompts(tmp_path, chat_encoder):
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(json.dumps(ROW))
    assert write_public_set(PUBLIC_SETS["gsm8k"], tmp_path / "out", tmp_path) == {"train.parquet": 1, "test.parquet": 1}
    (prompt,) = load_prompts(
        read_files([str(tmp_path / "out" / "test.parquet")], DataConfig()), DataConfig(), chat_encoder
    )
    assert (prompt.data_source, prompt.ground_truth) == ("openai/gsm8k", "1200")
    assert prompt.extra_info == {"split": "test", "index": 0, **ROW}
    assert prompt.messages[0]["content"].startswith(ROW["question"])
    assert prompt.messages[0]["content"].endswith('after "####".')


def test_a_bad_source_writes_nothing(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps(ROW))
    with pytest.raises(DataError, match=r"test\.jsonl does not exist"):
        write_public_set(PUBLIC_SETS["gsm8k"], tmp_path / "out", tmp_path)
    (tmp_path / "test.jsonl").write_text(json.dumps({**ROW, "answer": "1200"}))
    with pytest.raises(DataError, match=r"test\.jsonl, row 1: .*####"):
        write_public_set(PUBLIC_SETS["gsm8k"], tmp_path / "out", tmp_path)
    assert not (tmp_path / "out").exists()


def test_with_no_source_the_hubs_parquet_files_are_used(tmp_path, monkeypatch):
    pq.write_table(pa.Table.from_pylist([ROW, ROW]), tmp_path / "hub.parquet")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: str(tmp_path / "hub.parquet"))
    assert write_public_set(PUBLIC_SETS["gsm8k"], tmp_path / "out", None) == {"train.parquet": 2, "test.parquet": 2}


def test_an_unreachable_hub_suggests_source(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    with pytest.raises(DataError, match=r"no route\n.*--source"):
        write_public_set(PUBLIC_SETS["gsm8k"], tmp_path, None)


@pytest.mark.skipif(not ORIGINALS.is_dir(), reason="the original GSM8K files are not in ../shared/data/gsm8k")
def test_the_original_files(tmp_path):
    assert write_public_set(PUBLIC_SETS["gsm8k"], tmp_path, ORIGINALS) == {"train.parquet": 7473, "test.parquet": 1319}
    truths = [int(row["ground_truth"]) for row in pq.read_table(tmp_path / "test.parquet")["reward_model"].to_pylist()]
    assert truths[:3] == [18, 3, 70000]
