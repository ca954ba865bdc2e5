import json
import math
from html.parser import HTMLParser

import pytest

from verl_lite.errors import RefusedError
from verl_lite.report import write_report
from verl_lite.report.runs import read_run

VALIDATION = "val-core/openai/gsm8k/acc/mean@1"
MARKUP = "</pre></svg><script>alert(1)</script><img src=x> $\\nope{$ {{ 7 * 7 }}"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_run(folder, steps=4, seed=1):
    def metrics(step):
        timings = {"timing_s/gen": 3, "timing_s/update_actor": 1.5, "timing_s/step": 4.5}
        return {"step": step, "critic/score/mean": step / steps, "actor/grad_norm": None if step == 2 else 1, **timings}

    last = {"step": steps, VALIDATION: 0.75, "timing_s/testing": 20, "perf/peak_memory_gb/gen": 1.25}
    write_lines(folder / "metrics.jsonl", [{"step": 0, VALIDATION: 0.125}, *map(metrics, range(1, steps + 1)), last])
    samples = [{"step": n, "split": "val", "input": "1+1?", "output": f"answer {n}", "score": None} for n in (0, 2, 4)]
    write_lines(folder / "samples.jsonl", samples)
    events = [("start", None), ("checkpoint", 1), ("restart", 2), ("finish", 4), ("checkpoint", 4)]
    rows = [{"time": "2026-01-02T03:04:05", "step": n, "kind": kind, "message": f"{kind} at {n}"} for kind, n in events]
    write_lines(folder / "events.jsonl", rows)
    (folder / "config.yaml").write_text(f"trainer:\n  seed: {seed}\n  nnodes: 1\n")
    return folder


def test_a_report_shows_curves_costs_samples_and_events_and_needs_no_other_file(tmp_path):
    path = write_report([make_run(tmp_path / "run")])
    assert path == tmp_path / "run" / "report.html"
    page = Page(path)
    shown = {"finished", "0.125 → 0.75", "0.25 → 1", VALIDATION, "Gradient norm", "restart at 2", "checkpoint at 4"}
    assert shown | {"update_actor", "1.5 s", "20 s", "1.25 GB", "answer 0", "answer 4"} <= set(page.texts)
    assert not {"answer 2", "Entropy", "checkpoint at 1"} & set(page.texts)
    assert page.tags.count("svg") == 7
    assert all(link.startswith("#") for link in page.links)


def test_runs_are_told_apart_by_name_and_by_config(tmp_path):
    first, second = make_run(tmp_path / "a" / "run"), make_run(tmp_path / "b" / "run", steps=200, seed=2)
    page = Page(write_report([first, second, first]))
    assert {"a/run", "b/run", "trainer.seed"} <= set(page.texts)
    assert "trainer.nnodes" not in page.texts
    assert not (second / "report.html").exists()


def test_model_output_and_names_stay_text(tmp_path):
    folder = tmp_path / '"><img src=x> $a$'
    write_lines(folder / "metrics.jsonl", [{"step": 1, f"val-core/{MARKUP}": 1, f"timing_s/{MARKUP}": 1}])
    write_lines(folder / "samples.jsonl", [{"step": 1, "split": "train", "input": MARKUP, "output": "\ud83d" + MARKUP}])
    write_lines(folder / "events.jsonl", [{"kind": f'">{MARKUP}', "message": MARKUP}])
    (folder / "config.yaml").write_text(MARKUP)
    page = Page(write_report([folder]))
    assert not {"script", "img"} & set(page.tags)
    assert page.texts.count(MARKUP) == 4  # The bar's label, the prompt, the event and the config.
    assert {folder.name, f"?{MARKUP}"} <= set(page.texts)


def test_a_failure_is_shown_with_its_stacks_grouped(tmp_path):
    stacks = {"0": "in all_reduce", "1": "in sleep", "2": "in all_reduce"}
    failure = {"kind": "stalled", "rank": 0, "host": None, "message": "No progress for 300 s", "stacks": stacks}
    (make_run(tmp_path) / "failure.json").write_text(json.dumps(failure, indent=2))
    texts = set(Page(write_report([tmp_path])).texts)
    assert {"failed", "rank 0", "No progress for 300 s", "Stack of rank 0, 2", "in sleep"} <= texts


def test_a_growing_run_with_repeated_steps_and_nulls(tmp_path):
    write_lines(tmp_path / "metrics.jsonl", [{"step": n, "x": x} for n, x in [(1, 1), (2, 5), (2, 2), (3, None)]])
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 4, "x\xe2')
    (tmp_path / "failure.json").write_text('{"kind": "di')
    run = read_run(tmp_path, "run")
    assert (list(run.series("x").steps), list(run.series("x").finite)) == ([1, 2, 3], [1, 2])
    assert run.status == "not finished"
    assert math.isnan(run.series("x").values[-1])
    assert "not finished" in Page(write_report([tmp_path])).texts


def test_a_run_that_has_only_just_started(tmp_path):
    (tmp_path / "config.yaml").write_text("")
    assert "No step has been recorded yet." in Page(write_report([tmp_path])).texts


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="not a run folder: it has none of"):
        write_report([tmp_path])
    with pytest.raises(RefusedError, match="absent is not a run folder: there is no such folder"):
        write_report([make_run(tmp_path / "run"), tmp_path / "absent"])
    assert not list(tmp_path.rglob("*.html"))


@pytest.mark.parametrize("ending", ["", "\nbroken: [\n"])
def test_a_secret_that_an_older_run_wrote_out_is_masked(tmp_path, ending):
    folders = [make_run(tmp_path / name) for name in ("a", "b")]
    for folder in folders:
        secret = f"pass<&>word-{folder.name}"
        (folder / "config.yaml").write_text(f"reward_kwargs:\n  api_key: {secret}\n  max_tokens: 77\n{ending}")
        (folder / "failure.json").write_text(json.dumps({"kind": "reward", "message": f"401 {secret}"}))
        write_lines(folder / "events.jsonl", [{"kind": "failure", "message": secret}])
        write_lines(folder / "metrics.jsonl", [{"step": 1, f"timing_s/{secret}": 1}])
    text = " ".join(Page(write_report(folders)).texts)
    assert "word-" not in text and "401 ***" in text and "max_tokens: 77" in text


def test_control_characters_are_shown_as_escapes(tmp_path):
    text = "a\x1b[2J\x00\u202eb"
    write_lines(tmp_path / "metrics.jsonl", [{"step": 1, f"timing_s/{text}": 1}])
    write_lines(tmp_path / "samples.jsonl", [{"step": 1, "split": "train", "input": "", "output": text}])
    assert Page(write_report([tmp_path])).texts.count(r"a\x1b[2J\x00\u202eb") == 2
