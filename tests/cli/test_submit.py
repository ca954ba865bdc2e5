"""`verl-lite submit`, with a stand-in for sbatch. tests/slurm runs its scripts on a real Slurm."""

import os
import subprocess
import sys

import pytest

from tests.runs import ahead
from verl_lite.cli.main import main
from verl_lite.cli.submit import PYTHON_LINE
from verl_lite.resources import shipped_folder

KWARGS = "reward.custom_reward_function.reward_kwargs"
LITERAL = f"{KWARGS}={{password: abc}}"
ODD = ["trainer.project_name='a  \"b\" $HOME `id` it\\'s *'", "trainer.experiment_name=${trainer.device}"]


@pytest.fixture
def sbatch(tmp_path, monkeypatch):
    """The folder in which the stand-in leaves its `script`, its `options` and the first `secret`."""
    program = tmp_path / "sbatch"
    program.write_text(
        f"#!/bin/sh\ncat > {tmp_path}/script\nprintf '%s\\n' \"$@\" > {tmp_path}/options\n"
        f'printf %s "$VERL_LITE_SECRET_1" > {tmp_path}/secret\n'
        'case "$*" in *=nowhere*) echo "invalid partition" >&2; exit 1;; esac\necho Submitted batch job 7\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return tmp_path


@pytest.fixture
def dry_run(tiny, sbatch, capsys):
    def run(*words):
        assert main(["submit", "--dry-run", "--config-only", *tiny.overrides(sbatch / "run"), *words]) == 0
        assert not (sbatch / "script").exists()
        return capsys.readouterr().out

    return run


def handed_on(script):
    echo = script.partition("\nrecipes=")[0] + '\nprintf "%s\\0" "$python" "$@"'
    return subprocess.run(["bash", "-c", echo], capture_output=True, check=True).stdout.decode().split("\0")[:-1]


def directives(script):
    return [line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")]


def test_a_gpu_job_is_checked_and_queued_from_a_machine_with_no_gpu(tiny, sbatch, capsys):
    gpus = ["trainer.device=cuda", "trainer.nnodes=2", "trainer.n_gpus_per_node=4"]
    assert main(["submit", "--partition", "gpu", *tiny.overrides(sbatch / "run", *gpus), "--account=lab"]) == 0
    assert capsys.readouterr().out == "Submitted batch job 7\n"
    wanted = {"--nodes=2", "--gpus-per-node=4", "--partition=gpu", "--account=lab"}
    assert wanted <= set((sbatch / "options").read_text().splitlines())
    assert wanted <= set(directives((sbatch / "script").read_text()))
    assert not (sbatch / "run").exists()


@pytest.mark.parametrize(
    ("word", "reason"),
    [
        ("trainer.nodes=2", "trainer.nnodes"),
        ("trainer.nnodes=7", "ppo_mini_batch_size=7"),
        ("data.train_files=/absent.jsonl", "/absent.jsonl"),
        ("--sbatch=--nodes=4", "set trainer.nnodes"),
        ("--sbatch=exclusive", "not an sbatch option"),
        ("--job-name=a\nb", "not an sbatch option"),
    ],
)
def test_a_bad_launch_is_refused_and_not_queued(tiny, sbatch, capsys, word, reason):
    assert main(["submit", *tiny.overrides(sbatch / "run"), word]) == 2
    assert reason in capsys.readouterr().err
    assert not (sbatch / "script").exists()


def test_config_only_reads_no_data(dry_run):
    assert "data.train_files=/absent.jsonl" in dry_run("data.train_files=/absent.jsonl")


def test_the_node_count_chooses_the_template(dry_run):
    assert "start_ray" not in dry_run()
    assert "start_ray" in dry_run("trainer.nnodes=2")


def test_an_option_replaces_the_templates_own(dry_run):
    found = directives(dry_run("--time=10", "--sbatch=--signal=B:USR1@60", "--sbatch=--comment=a b"))
    assert [line for line in found if line.startswith(("--time", "--signal"))] == ["--time=10", "--signal=B:USR1@60"]
    assert {"'--comment=a b'", "--open-mode=append", "--requeue"} <= set(found)


@pytest.mark.parametrize(
    ("words", "asked"),
    [
        ([], []),
        (["trainer.device=auto"], ["--gpus-per-node=1"]),
        (["trainer.device=cuda", "trainer.n_gpus_per_node=2", "--sbatch=--gres=gpu:h100:2"], ["--gres=gpu:h100:2"]),
    ],
)
def test_gpus_are_asked_for_once_and_not_for_a_cpu_run(dry_run, words, asked):
    assert [line for line in directives(dry_run(*words)) if "gpu" in line] == asked


@pytest.mark.parametrize(
    ("words", "asked"),
    [
        (["trainer.n_gpus_per_node=8"], ["--cpus-per-task=64", "--mem=384G"]),
        (["--sbatch=--gres=gpu:h100:4"], ["--cpus-per-task=32", "--mem=192G"]),
        (["--sbatch=--gpus=4", "trainer.nnodes=2"], ["--cpus-per-task=16", "--mem=96G"]),
        (["--sbatch=--exclusive"], ["--cpus-per-task=8", "--mem=0"]),
        (["--cpus-per-task=3", "--mem=5G"], ["--cpus-per-task=3", "--mem=5G"]),
        (["--sbatch=--cpus-per-gpu=3", "--sbatch=--mem-per-gpu=5G"], ["--cpus-per-gpu=3", "--mem-per-gpu=5G"]),
    ],
)
def test_cpus_and_memory_follow_the_gpus_unless_they_are_given(dry_run, words, asked):
    found = directives(dry_run("trainer.device=cuda", *words))
    assert [line for line in found if line.startswith(("--cpus", "--mem"))] == asked


def test_a_run_that_would_start_over_is_not_requeued(dry_run):
    assert directives(dry_run("trainer.resume_mode=disable"))[-1] == "--no-requeue"


def test_the_shell_hands_on_the_arguments_and_this_python_unchanged(dry_run, sbatch):
    (sbatch / "my run.yaml").write_text("trainer: {seed: 3}\n")
    script = dry_run("--config-path", str(sbatch), "--config-name", "my run", *ODD)
    words = handed_on(script)
    assert words[:3] == [sys.executable, "--config-name=my run", f"--config-path={sbatch}"]
    assert words[-2:] == ODD


def test_a_refusing_or_missing_sbatch_is_reported(tiny, sbatch, capfd, monkeypatch):
    words = ["submit", "--config-only", "--partition=nowhere", *tiny.overrides(sbatch / "run")]
    assert main(words) == 2
    assert "invalid partition\nRefused: sbatch ended with code 1" in capfd.readouterr().err
    monkeypatch.setenv("PATH", str(sbatch / "empty"))
    assert main(words) == 2
    assert "sbatch is not on PATH" in capfd.readouterr().err


@pytest.mark.parametrize("name", ["single_node", "multi_node"])
def test_the_templates_ask_for_the_warning_signal(name):
    template = (shipped_folder("recipes") / "slurm" / f"{name}.sbatch").read_text()
    assert "--signal=B:USR1@300" in directives(template) and PYTHON_LINE in template


def test_a_name_with_a_newline_or_an_escape_code_stays_one_word(dry_run, sbatch):
    name = f'trainer.experiment_name="é\'\\x\ntouch {sbatch}/ran\r\n\x1b[2J"'
    script = dry_run(name)
    assert all(line.isprintable() and not line.startswith("touch") for line in script.split("\n"))
    assert handed_on(script)[-1] == name
    assert not (sbatch / "ran").exists()


def test_a_literal_secret_travels_in_the_environment_and_not_in_the_script(tiny, sbatch, monkeypatch):
    monkeypatch.setenv("KEY", "from-variable")
    words = [f"{KWARGS}.token=${{oc.env:KEY}}", "trainer.experiment_name=${oc.env:KEY}", LITERAL]
    export = "--export=ALL,HF_TOKEN=exported"
    assert main(["submit", "--config-only", f"--sbatch={export}", *tiny.overrides(sbatch / "run", *words)]) == 0
    script = (sbatch / "script").read_text()
    assert not any(secret in script for secret in ("from-variable", "abc", "exported"))
    assert export in (sbatch / "options").read_text()
    monkeypatch.setenv("VERL_LITE_SECRET_1", (sbatch / "secret").read_text())
    assert handed_on(script)[-3:] == words


def test_a_secret_that_would_not_reach_the_job_is_pointed_out(sbatch, capsys):
    assert main(["submit", "--config-only", "--dry-run", LITERAL]) == 0
    script, warnings = capsys.readouterr()
    assert f"export VERL_LITE_SECRET_1={KWARGS}=..." in warnings and "abc" not in script + warnings
    assert main(["submit", "--config-only", "--sbatch=--export=NONE", LITERAL]) == 2
    assert "Add ALL to --export" in capsys.readouterr().err and not (sbatch / "script").exists()


@pytest.mark.parametrize(("asked", "nodes", "gpus"), [([], 3, 6), (["--sbatch=--nodes=2"], 2, 8)])
def test_a_separate_rollout_gets_nodes_of_its_own_or_shares_the_trainers(asked, nodes, gpus, dry_run):
    layout = ["trainer.device=cuda", "trainer.nnodes=2", "trainer.n_gpus_per_node=2", *ahead("separate_async", 1, 6)]
    script = dry_run(*layout, *asked)
    assert {f"--nodes={nodes}", f"--gpus-per-node={gpus}"} <= set(directives(script))
    assert handed_on(script)[-1] == "trainer.nnodes=2"
