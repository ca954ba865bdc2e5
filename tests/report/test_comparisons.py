import json

import numpy as np
import pytest

from tests.report.test_report import MARKUP, Page, make_run, write_lines
from tests.runs import VARIED
from verl_lite.cli.main import main
from verl_lite.report import write_report
from verl_lite.report.curves import curve_of
from verl_lite.report.experiments import differences, group_seeds
from verl_lite.report.runs import read_runs
from verl_lite.report.series import Series


def configure(folder, lr, seed):
    trainer = {"seed": seed, "default_local_dir": str(folder), "experiment_name": folder.name}
    folder.mkdir(exist_ok=True)
    others = {"optim": {"lr": lr, "log": f"{folder}/log"}, "data": {"template_date": f"2025-01-0{seed}"}}
    (folder / "config.yaml").write_text(json.dumps({"trainer": trainer} | others))
    return folder


def test_components_and_diagnostics_are_charted_and_any_other_metric_on_request(tmp_path, capsys):
    usual, others = {"reward/format", "actor/gate"}, {"actor/lr", "val-aux/s/acc/pass@2", "val-aux/s/acc/stderr@2"}
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1} | dict.fromkeys(usual | others, 0.5)])

    def charted(*options):
        assert main(["report", str(tmp_path), *options]) == 0
        return (usual | others) & set(Page(tmp_path / "report.html").texts)

    assert charted() == usual
    assert charted("--metric", "actor/lr", "--metric", "val-aux/*/pass@*") == usual | {
        "actor/lr",
        "val-aux/s/acc/pass@2",
    }
    assert main(["report", str(tmp_path), "--metric", "reward/fromat"]) == 2
    assert "reward/fromat matches no logged metric. Did you mean reward/format" in capsys.readouterr().err


def test_only_runs_that_differ_in_the_seed_alone_are_averaged(tmp_path):
    settings = {"a": (1, 1), "b": (2, 1), "c": (1, 2), "d": (2, 2), "e": (3, 1)}
    folders = [configure(make_run(tmp_path / name), *values) for name, values in settings.items()]
    found = {one.label: [run.name for run in one.runs] for one in group_seeds(read_runs(folders))}
    assert found == {"lr=1": ["a", "c"], "lr=2": ["b", "d"], "lr=3": ["e"]}
    assert Page(write_report(folders)).texts.count("mean of 2 seeds") == 2
    assert len(group_seeds(read_runs([folders[0], configure(make_run(tmp_path / "again"), 1, 1)]))) == 2


def test_a_free_form_key_that_one_run_lacks_differs_and_a_newer_releases_key_does_not(tmp_path):
    folders = [make_run(tmp_path / name) for name in "ab"]
    (folders[0] / "config.yaml").write_text("trainer: {seed: 1}")
    (folders[1] / "config.yaml").write_text("{trainer: {seed: 1, save_last: true}, reward: {reward_kwargs: {hint: 2}}}")
    assert differences(read_runs(folders)) == {"reward.reward_kwargs.hint": ["", "2"]}


def test_the_band_spans_the_seeds_that_have_a_value():
    seeds = [([1, 2, 3], [0, 1, 5]), ([1, 2], [2, 3]), ([1, 2, 3], [7, np.nan, 7])]
    curve = curve_of([Series(np.array(steps), np.array(values, float)) for steps, values in seeds])
    assert [part.tolist() for part in curve] == [[1, 2, 3], [3, 2, 6], [0, 1, 5], [7, 3, 7], [2]]


def test_a_long_curve_keeps_its_spike_in_few_points():
    steps = np.arange(1, 10_001)
    curve = curve_of([Series(steps, np.where(steps == 4321, 50.0, 1.0))])
    assert (len(curve.steps), curve.high.max(), curve.mean[0]) == (160, 50, 1)


def test_a_sweep_of_twelve_long_runs_makes_a_small_page(tmp_path):
    random, names = np.random.default_rng(0), [f"run{number}" for number in range(12)]
    for number, name in enumerate(names):
        rewards = enumerate(random.random(10_000).tolist(), 1)
        write_lines(tmp_path / name / "metrics.jsonl", ({"step": n, "critic/score/mean": x} for n, x in rewards))
        group = [{"output": "word " * 20_000, "score": 1, "advantage": 0}] * 8
        write_lines(tmp_path / name / "samples.jsonl", [{"step": 1, "split": "train", "input": "?", "group": group}])
        configure(tmp_path / name, number, 1)
    write_lines(tmp_path / "sweep.jsonl", [{"runs": ["dropped"]}, {"runs": [*names, "not-started"]}])
    path = write_report([tmp_path])
    assert path == tmp_path / "report.html" and path.stat().st_size < 1_200_000
    texts = Page(path).texts
    assert set(names) <= set(texts) and texts.count("10,000") == 12


def test_a_group_shows_each_response_best_first_and_turn_by_turn(tmp_path):
    turns = [{"role": "assistant", "content": MARKUP}, {"role": "tool", "name": "add", "content": "two"}]
    group = [
        {"output": "lost", "score": None, "advantage": None},
        {"output": "bad", "score": 0, "advantage": -0.707},
        {"output": "joined", "score": 1, "advantage": 0.707, "turns": turns},
    ]
    write_lines(make_run(tmp_path) / "samples.jsonl", [{"step": 3, "split": "train", "input": "?", "group": group}])
    page = Page(write_report([tmp_path]))
    texts = list(filter(None, page.texts))
    shown = ["1", "+0.707", "assistant", MARKUP, "tool add", "two", "0", "-0.707", "bad", "none", "none", "lost"]
    assert texts[texts.index("Response") + 1 :][: len(shown)] == shown and "script" not in page.tags


def test_a_run_records_whole_groups_with_the_advantages_it_trained_on(train, monkeypatch):
    monkeypatch.setattr("verl_lite.trainer.recorder.WHOLE_GROUPS_KEPT", 2)
    run = train(*VARIED, "trainer.total_training_steps=6")
    samples = run.lines("samples.jsonl")
    assert len(samples) == 12 and [sample["step"] for sample in samples if "group" in sample] == [1, 2, 4, 6]
    for sample in (sample for sample in samples if "group" in sample):
        dumped = [line for line in run.responses(sample["step"]) if line["input"] == sample["input"]]
        assert [(one["output"], one["score"]) for one in sample["group"]] == [(x["output"], x["score"]) for x in dumped]
        scores = np.array([line["score"] for line in dumped])
        expected = (scores - scores.mean()) / scores.std(ddof=1)
        assert [one["advantage"] for one in sample["group"]] == pytest.approx(expected, abs=1e-3)
        assert sample["advantage"] == sample["group"][0]["advantage"]
