"""Parquet files and hub data sets give the rows that JSONL gives."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from verl_lite.config.schema import DataConfig
from verl_lite.data.sources import read_rows
from verl_lite.errors import DataError


def row(tool, **arguments):
    call = {"type": "function", "function": {"name": tool, "arguments": arguments}}
    return {
        "prompt": [{"role": "assistant", "content": "", "tool_calls": [call]}],
        "extra_info": {"tools_kwargs": {tool: {"create_kwargs": arguments}}},
    }


@pytest.fixture(params=["file", "hub"])
def read(request, tmp_path, monkeypatch):
    """Reads the data set that `write` saves as a Parquet file."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    (tmp_path / "set").mkdir()
    path = tmp_path / "set" / "train.parquet"

    def saved_and_read(write):
        write(path)
        source = str(path) if request.param == "file" else f"hub://{path.parent}:train"
        return [record for _, record in read_rows([source], "train", DataConfig(), None)]

    return saved_and_read


def test_one_rows_arguments_do_not_appear_in_another(read):
    rows = [row("add", a=1, b=2, nothing=None), row("search", query={"text": "cats"}, nothing=None)]
    assert read(lambda path: pq.write_table(pa.Table.from_pylist(rows), path)) == rows


def test_other_objects_keep_every_key_as_in_verl(read):
    table = pa.Table.from_pylist([{"extra_info": {"a": 1}}, {"extra_info": {"b": 2}}])
    assert read(lambda path: pq.write_table(table, path))[0] == {"extra_info": {"a": 1, "b": None}}


def test_the_json_columns_of_datasets_are_decoded(read):
    from datasets import Dataset, Features, Json, List

    features = Features({"prompt": List(Json()), "reward_model": {"ground_truth": Json()}, "extra_info": Json()})
    rows = [
        row("add", a=None) | {"reward_model": {"ground_truth": "three"}},
        row("search", query="cats") | {"reward_model": {"ground_truth": [1, {"two": 2}]}},
    ]
    assert read(Dataset.from_list(rows, features=features).to_parquet) == rows


def test_a_map_is_an_object_and_damaged_json_is_refused_by_row(load, tmp_path):
    def loaded(**columns):
        pq.write_table(pa.table({"prompt": ["a", "b"]} | columns), tmp_path / "table.parquet")
        return load((tmp_path / "table.parquet").read_bytes(), "train.parquet")

    maps = pa.array([{"x": 1}, {"y": 2}], pa.map_(pa.string(), pa.int64()))
    assert [prompt.extra_info for prompt in loaded(extra_info=maps)] == [{"x": 1}, {"y": 2}]
    with pytest.raises(DataError, match="row 2: 'level' has the type JSON"):
        loaded(level=pa.array(["1", "{"], pa.json_()))
