"""The package as a user installs it: outside the checkout, with its required dependencies alone."""

import subprocess
import sys

import pytest

from tests.runs import ROOT, Run

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


def test_a_wheel_and_a_git_url_train_resume_export_report_examine_and_fill_a_template(tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    python, command = tmp_path / "venv/bin/python", tmp_path / "venv/bin/verl-lite"
    quickstart = ["--config-name", "quickstart", "data.val_max_samples=4", "trainer.save_freq=1"]
    folder = tmp_path / "checkpoints/quickstart/addition"
    run("git", "clone", ROOT, "source")
    run(sys.executable, "-m", "build", "--outdir", "dist", "source")
    run(sys.executable, "-m", "venv", "venv")

    run(python, "-m", "pip", "install", "-c", ROOT / "constraints.txt", *tmp_path.glob("dist/*.whl"))
    run(python, "-m", "verl_lite.main_ppo", *quickstart, "trainer.total_training_steps=1")
    assert "Saved" in (folder / "events.jsonl").read_text()
    run(python, "-m", "verl_lite.main_ppo", *quickstart, "trainer.total_training_steps=2")
    run(command, "export", folder, "--out", "exported")
    run(python, "-c", "import transformers; transformers.pipeline('text-generation', 'exported')")
    run(command, "report", folder)
    assert "<svg" in (folder / "report.html").read_text() or "data:image" in (folder / "report.html").read_text()
    run(command, "doctor")
    assert "#SBATCH --nodes=2" in run(command, "submit", "--dry-run", *quickstart, "trainer.nnodes=2")

    run(python, "-m", "pip", "install", "--force-reinstall", "--no-deps", f"git+file://{ROOT}")
    run(python, "-m", "verl_lite.main_ppo", *quickstart, "trainer.total_training_steps=3")
    assert [line["step"] for line in Run(folder).metrics] == [0, 1, 2, 3]
    assert [event["kind"] for event in Run(folder).lines("events.jsonl")].count("resume") == 2
