"""Rows from a data set's name, through the user's function, from a custom class, and in a curriculum's order."""

import json
from pathlib import Path

import pytest

from tests.runs import VARIED
from verl_lite import DataError, RunFailedError, load_config
from verl_lite.preflight import load_inputs

CODE = """
import numpy as np

def map_row(row, split, least=0):
    if row["level"] >= least:
        return {"prompt": f"{row['letter']} {split[0]} >".replace("t", "a").replace("v", "b"), "answer": row["letter"]}

def is_hard(row):
    return row["level"] > 5

def breaks(row):
    return 1 / (2 - row["level"]) > 0

def forgets(row):
    row["level"] += 1

class Rows:
    def __init__(self, data_files, tokenizer, config, processor=None):
        self.count = config.max_prompt_length + len(data_files)

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return {"raw_prompt": np.array([{"role": "user", "content": "a >"}]), "extra_info": {"index": np.int64(index)}}

class Tensors(Rows):
    def __getitem__(self, index):
        return {"input_ids": np.zeros(3)}

class LowestFirst:
    def __init__(self, rows, past=0):
        self.scores, self.past = {index: [] for index, row in enumerate(rows) if "g" not in row["prompt"]}, past

    def sample(self, count, rng):
        keys = {index: (len(scores), sum(scores), rng.random()) for index, scores in self.scores.items()}
        return [index + self.past for index in sorted(keys, key=keys.get)[:count]]

    def update(self, index, scores):
        self.scores[index] += scores

    def state_dict(self):
        return self.scores

    def load_state_dict(self, state):
        self.scores = state
"""


@pytest.fixture
def code(tmp_path):
    (path := tmp_path / f"hooks_{tmp_path.name}.py").write_text(CODE)
    return path


@pytest.fixture
def inputs(tiny, tmp_path):
    rows = [{"letter": letter, "level": level, "prompt": "c >"} for level, letter in enumerate("abcdefg" * 2)]
    (tmp_path / "set").mkdir()
    for split in ("train", "test"):
        (tmp_path / f"set/{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows[split == "test" :]))
    files = [f"data.{key}_files={tmp_path}/set/{split}.jsonl" for key, split in (("train", "train"), ("val", "test"))]
    return lambda *more: load_inputs(load_config(tiny.overrides(tmp_path / "run", *files, *more)))


def test_a_data_set_by_name_and_split(inputs, tmp_path, monkeypatch):
    """datasets reads a folder as it reads a repository on the hub."""
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    found = inputs(f"data.train_files=hub://{tmp_path}/set:train", f"data.val_files=hub://{tmp_path}/set:default:test")
    assert (len(found.train), len(found.val), found.val[0].extra_info) == (14, 13, {"letter": "b", "level": 1})
    assert len(inputs(f"data.train_files='hub://{tmp_path}/set:train[:9]'").train) == 9
    for source, expected in ((f"{tmp_path}/set", "names no split"), (f"{tmp_path}/set:dev", "cannot be loaded.*dev")):
        with pytest.raises(DataError, match=expected):
            inputs(f"data.train_files=hub://{source}")


def test_a_function_maps_and_filters(inputs, code):
    found = inputs(f"data.map_function={{path: {code}, kwargs: {{least: 4}}}}", "data.answer_key=answer")
    first = found.train[0]
    assert (len(found.train), first.origin, first.ground_truth) == (10, "train.jsonl, row 5", "e")
    assert [one[0].messages[0]["content"] for one in (found.train, found.val)] == ["e a >", "e b >"]
    assert len(inputs(f"data.map_function={{path: {code}, name: is_hard}}").train) == 8
    faults = {
        "breaks": "(?s)On train.jsonl, row 3.*ZeroDivision",
        "forgets": "kept none",
        "absent": "only: map_row, is_",
    }
    for name, expected in faults.items():
        with pytest.raises(DataError, match=expected):
            inputs(f"data.map_function={{path: {code}, name: {name}}}")


def test_verls_custom_class(inputs, code, tmp_path):
    found = inputs(
        f"data.custom_cls={{path: {code}, name: Rows}}", "data.use_chat_template=false", "data.train_files=any"
    )
    assert (len(found.train), found.train[8].extra_info, found.train[8].ids.tolist()) == (9, {"index": 8}, [3, 2])
    (theirs := Path(tmp_path, "of_verl.py")).write_text("from verl.utils.dataset import RLHFDataset")
    for path, name in ((code, "Tensors"), (theirs, "Mine")):
        with pytest.raises(DataError, match=r"set data\.map_function\.path"):
            inputs(f"data.custom_cls={{path: {path}, name: {name}}}")


def test_a_curriculum_sees_the_scores_and_resumes(train, code, tmp_path):
    settings = [*VARIED, f"data.sampler={{class_path: {code}, class_name: LowestFirst}}", "data.train_max_samples=27"]
    whole = train(*settings, "trainer.total_training_steps=5")
    for steps in (3, 5):
        parts = train(
            *settings, f"trainer.total_training_steps={steps}", "trainer.save_freq=3", folder=tmp_path / "run"
        )
    assert [parts.prompts(step) for step in (4, 5)] == [whole.prompts(step) for step in (4, 5)]
    assert not any("g" in prompt for prompt in whole.trained_prompts())
    assert {*whole.prompts(1), *whole.prompts(2)} == set(whole.trained_prompts())  # The unseen come first.
    with pytest.raises(DataError, match="it has no method sample, update"):
        train(f"data.sampler={{class_path: {code}, class_name: Rows}}")
    with pytest.raises(RunFailedError, match="must return 8 indices below 27"):
        train(*settings, "+data.sampler.kwargs.past=27")
