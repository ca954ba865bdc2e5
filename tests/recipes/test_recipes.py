"""Every recipe, from another folder. Its own script runs; the trainer's arguments are then scaled down and trained."""

import json
import os
import subprocess
import sys
from contextlib import chdir

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoModelForSequenceClassification

from tests.agents.chat import MULTI_TURN, save_chat_model
from tests.pictures.families import noise, save_vision_model
from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT, Run
from tests.tiny import save_model
from verl_lite.cli.main import main
from verl_lite.utils.pictures import bytes_of_image

RECIPES = ROOT / "recipes"
SCRIPTS = sorted(str(path.relative_to(RECIPES)) for path in RECIPES.glob("*.sh") if path.name != "common.sh")
SCRIPTS += ["own_task/run.sh", "own_agent/run.sh", "shapes/run.sh"]
# Hands the trainer's arguments back, so that warm workers can run them. All else goes to Python.
PYTHON = f"""#!/bin/sh
[ "$2" = verl_lite.main_ppo ] || exec {sys.executable} "$@"
shift 2 && printf '%s\\0' "$@" > arguments
"""
VARIED_REWARD = "import zlib\ndef compute_score(solution_str): return zlib.crc32(solution_str.encode()) % 7\n"


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assets")
    (save_model(folder / "model") / "chat_template.jinja").write_text("{{ messages[-1].content }} >")
    save_chat_model(folder / "chat")
    labels = {0: "NEGATIVE", 1: "POSITIVE"}
    save_model(folder / "classifier", auto_class=AutoModelForSequenceClassification, id2label=labels)
    rows = [{"question": f"What is {number} + 1?", "answer": f"#### {number + 1}"} for number in range(16)]
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        diagrams = [{"problem": "<image>x?", "answer": "1", "images": [bytes_of_image(noise(0))]}] * 4
        pq.write_table(pa.Table.from_pylist(diagrams), folder / f"{split}-00000-of-00001.parquet")
    save_vision_model(folder / "vision", "SmolVLM")
    (folder / "varied.py").write_text(VARIED_REWARD)
    (folder / "python").write_text(PYTHON)
    (folder / "python").chmod(0o755)
    return folder


def run_recipe(script, *arguments, folder, **env):
    command = [RECIPES / script, *arguments]
    subprocess.run(command, cwd=folder, env=os.environ | {name: str(value) for name, value in env.items()}, check=True)


def scaled_down(script, assets):
    settings = [f"{MODEL}.path={assets}/model", f"reward.reward_model.model_path={assets}/classifier"]
    settings += ["data.train_batch_size=4", f"{ACTOR}.ppo_mini_batch_size=4", "data.max_prompt_length=48"]
    settings += ["data.max_response_length=6", "trainer.total_training_steps=2", "trainer.default_local_dir=run"]
    settings += ["trainer.device=cpu", "trainer.nnodes=1", f"trainer.n_gpus_per_node={4 if 'ulysses' in script else 1}"]
    settings += [f"{ROLLOUT}.name=hf", f"{ROLLOUT}.tensor_model_parallel_size=1", f"{ACTOR}.fsdp_config.fsdp_size=-1"]
    if script == "dapo.sh":  # Its filter needs a reward that a random model sometimes earns.
        settings += ["data.gen_batch_size=8", "reward.reward_kwargs.overlong_buffer_cfg.len=2"]
        settings += [f"reward.custom_reward_function.path={assets}/varied.py"]
    if script in ("geo3k.sh", "shapes/run.sh"):
        settings += [f"{MODEL}.path={assets}/vision", "data.max_prompt_length=200", "data.val_max_samples=4"]
    if script == "own_agent/run.sh":
        settings += ["data.val_max_samples=2", f"{MULTI_TURN}.num_workers=1"]
    if "calculator" in script or script == "own_agent/run.sh":
        settings += [f"{MODEL}.path={assets}/chat", "data.max_prompt_length=200", f"{MULTI_TURN}.format=hermes"]
    return settings


@pytest.mark.parametrize("script", SCRIPTS)
def test_it_passes_the_check_at_full_size_and_trains_when_scaled_down(script, assets, train_as_given, tmp_path):
    odd = "trainer.project_name='two words, $HOME'"
    run_recipe(script, odd, folder=tmp_path, PYTHON=assets / "python", GSM8K_SOURCE=assets, GEO3K_SOURCE=assets)
    arguments = (tmp_path / "arguments").read_text().split("\0")[:-1]
    assert arguments[0] == "--config-name" and arguments[-1] == odd
    assert main(["check", "--config-only", *arguments]) == 0
    with chdir(tmp_path):
        train_as_given([*arguments[2:], *scaled_down(script, assets)], arguments[1])
    assert Run(tmp_path / "run").metrics[-1]["training/global_step"] == 2
    assert script in (RECIPES / "README.md").read_text()


@pytest.mark.long
def test_a_recipe_end_to_end(assets, tmp_path):
    settings = scaled_down("gsm8k_ppo.sh", assets)
    run_recipe("gsm8k_ppo.sh", *settings, folder=tmp_path, PYTHON=sys.executable, GSM8K_SOURCE=assets)
    assert "val-core/openai/gsm8k/acc/mean@1" in Run(tmp_path / "run").metrics[-1]


@pytest.mark.parametrize(
    ("flags", "code", "shown"), [([], 0, "0.1 0.2 0.3 0.4]"), (["--hang"], 3, "(deadlock): rank 1")]
)
@pytest.mark.long
def test_the_worker_group_example(flags, code, shown):
    done = subprocess.run([sys.executable, RECIPES / "worker_group.py", *flags], capture_output=True, text=True)
    assert done.returncode == code and shown in done.stdout + done.stderr
