import json

from verl_lite.tracking.console import Console

METRIC = "val-core/copy/reward/mean@1"


def launch(folder, scores, prompt="1+1?", trains=True):
    """Records a validation at each step as the trainer does, and ends with the summary."""
    console = Console(4, shows_steps=False)
    for step, score in scores.items():
        metrics = {METRIC: score} | ({"timing_s/step": 1} if step and trains else {})
        sample = {"input": prompt, "output": f"answer {step}\x1b[2J", "score": score}
        for name, row in (("metrics.jsonl", metrics), ("samples.jsonl", {"split": "val"} | sample)):
            with (folder / name).open("a") as file:
                print(json.dumps({"step": step} | row), file=file)
        console.remember_answers([prompt], [sample])
        console.show_step(step, metrics)
    console.show_summary(folder, None)


def test_the_summary_after_a_resume_runs_from_step_0(tmp_path, capsys):
    launch(tmp_path, {0: 0.24, 1: 0.1})
    assert "0.240 -> 0.100\n" in capsys.readouterr().out
    launch(tmp_path, {2: 0.18, 3: 0.5})
    summary = capsys.readouterr().out
    assert "0.240 -> 0.500\n" in summary and r"before  0.24  'answer 0\x1b[2J'" in summary
    launch(tmp_path, {4: 0.75}, prompt="Another question?")
    summary = capsys.readouterr().out
    assert "0.240 -> 0.750\n" in summary and "before" not in summary


def test_a_summary_that_cannot_start_at_step_0_says_so(tmp_path, capsys):
    launch(tmp_path, {2: 0.18})
    assert "->" not in capsys.readouterr().out
    launch(tmp_path, {4: 0.24})
    assert "0.180 -> 0.240 (since step 2)" in capsys.readouterr().out


def test_validation_alone_is_not_compared_with_the_training_run(tmp_path, capsys):
    launch(tmp_path, {0: 0.24})
    launch(tmp_path, {4: 0.9}, trains=False)
    assert "->" not in capsys.readouterr().out


def test_a_data_source_cannot_steer_the_terminal_or_start_a_line(capsys):
    Console(1, shows_steps=True).show_step(0, {"val-core/\x1b]0;é\x07\r\x9b\u202e\nDone/acc": 1})
    assert capsys.readouterr().out == r"validation at step 0  \x1b]0;é\x07\r\x9b\u202e\nDone/acc 1.000" + "\n"
