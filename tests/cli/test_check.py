"""The commands that end before any worker starts."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.runs import ACTOR, ROLLOUT
from verl_lite.cli import train
from verl_lite.cli.main import main
from verl_lite.config.keys import value_in

ENV_VARS = "ray_kwargs.ray_init.runtime_env.env_vars"
TOO_SMALL = ["trainer.n_gpus_per_node=8", f"{ROLLOUT}.log_prob_micro_batch_size=4"]


@pytest.mark.parametrize("command", [["verl_lite", "check", "--config-only"], ["verl_lite.main_ppo"]])
def test_a_bad_config_exits_2_before_anything_heavy_is_imported(command):
    done = subprocess.run([sys.executable, "-Ximporttime", "-m", *command, *TOO_SMALL], capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines() if line.startswith("import time")}
    assert done.returncode == 2
    assert "4 % 8 = 4" in done.stderr and "Traceback" not in done.stderr
    assert "pydantic" in imported and not imported & {"torch", "ray", "numpy", "transformers"}


def test_a_launch_for_64_gpus_is_checked_with_no_model_or_data(capsys):
    assert main(["check", "trainer.nnodes=8", "--config-only", "trainer.n_gpus_per_node=8", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert (plan["ok"], plan["world_size"], plan["passes"]["actor"]["rows_per_rank"]) == (True, 64, 4)


def test_a_refusal_as_json(capsys):
    assert main(["check", "--json", *TOO_SMALL]) == 2
    answer = json.loads(capsys.readouterr().out)
    assert answer["ok"] is False and "4 % 8 = 4" in answer["error"]


def test_the_whole_check_prints_scorer_estimate_and_plan_and_writes_nothing(tiny, tmp_path, capsys):
    assert main(["check", *tiny.overrides(tmp_path / "run", "~trainer.total_training_steps")]) == 0
    output = " ".join(capsys.readouterr().out.split())
    for fact in ("compute_score in", "an estimate", "8 prompts x 4 = 32 sequences", f"total steps {300 // 8 * 30}"):
        assert fact in output
    assert not list(tmp_path.iterdir())


def test_cfg_job_prints_the_resolved_config(capsys):
    assert train.main(["--config-name", "quickstart", "--cfg", "job", f"{ACTOR}.grad_clip=3"]) == 0
    actor = yaml.safe_load(capsys.readouterr().out)["actor_rollout_ref"]["actor"]
    assert (actor["optim"]["clip_grad"], actor["ppo_mini_batch_size"]) == (3, 4)


def test_an_unknown_key_suggests_the_nearest(capsys):
    assert train.main(["+trainer.total_epoch=3"]) == 2
    assert "trainer.total_epochs" in capsys.readouterr().err


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_reward_file_that_fails_with_a_secret_shows_neither_it_nor_escape_codes(tiny, tmp_path, capsys, flags):
    (tmp_path / "reward.py").write_text("import os\nraise ValueError('\\x1b[2J' + os.environ['HF_TOKEN'])")
    words = [f"custom_reward_function.path={tmp_path}/reward.py", f"{ENV_VARS}.HF_TOKEN=written-out"]
    assert main(["check", *flags, *tiny.overrides(tmp_path / "run", "~reward.custom_reward_function", *words)]) == 2
    output = "".join(capsys.readouterr())
    assert r"ValueError: \x1b[2J***" in output and "written-out" not in output and "\x1b" not in output


def test_the_banner_holds_no_escape_code(tiny, tmp_path, capsys):
    assert main(["check", *tiny.overrides(f"'{tmp_path}/\x1b[2J'")]) == 0
    assert rf"{tmp_path}/\x1b[2J" in capsys.readouterr().out


@pytest.mark.parametrize(("flags", "home"), [([], "${oc.env:HOME}"), (["--resolve"], "/home/someone")])
def test_cfg_job_prints_no_secret(capsys, monkeypatch, flags, home):
    monkeypatch.setenv("HOME", "/home/someone")
    monkeypatch.setenv("KEY", "from-variable")
    override = f"{ENV_VARS}={{A: '${{oc.env:KEY}}', B: '${{oc.env:HOME}}', HF_TOKEN: written-out}}"
    assert train.main(["--cfg", "job", *flags, override]) == 0
    printed = value_in(yaml.safe_load(capsys.readouterr().out), ENV_VARS)
    assert printed == {"A": "${oc.env:KEY}", "B": home, "HF_TOKEN": "***"}


def test_an_unknown_option_is_quoted_without_its_secret(capsys):
    with pytest.raises(SystemExit):
        train.main(["--api-key=written-out"])
    assert capsys.readouterr().err.endswith("unrecognized arguments: --api-key=***\n")
