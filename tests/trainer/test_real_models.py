"""Pretrained models from the hub. `make test-slow ARGS=-rP` shows the scores."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

from tests import plain
from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT, Run, relative_gap
from verl_lite.batch import Batch, Ragged
from verl_lite.cli.main import main
from verl_lite.config.plan import PassPlan
from verl_lite.config.roles import ModelConfig
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.heads import PolicyHead

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
GSM8K = ROOT.parent / "shared" / "data" / "gsm8k"
LORA = [f"{MODEL}.lora_rank=16", f"{ACTOR}.optim.lr=5e-4"]


@pytest.mark.parametrize("settings", [[], LORA], ids=["full", "lora"])
def test_the_quick_start_learns(settings, train_as_given, tmp_path):
    train_as_given([*settings, f"trainer.default_local_dir={tmp_path}"], "quickstart")
    before, *_, after = (score for line in Run(tmp_path).metrics for name, score in line.items() if is_core(name))
    assert after - before >= 0.3


def test_a_warm_start_and_a_mix_raise_each_sources_score(tmp_path):
    script = ROOT / "recipes" / "post_training" / "run.sh"
    subprocess.run([script], cwd=tmp_path, env=os.environ | {"PYTHON": sys.executable}, check=True)
    before, *_, after = Run(tmp_path / "checkpoints" / "post_training" / "mix").metrics
    gains = {name: after[name] - score for name, score in before.items() if is_core(name)}
    assert len(gains) == 3 and min(gains.values()) > 0


def is_core(metric):
    return metric.startswith("val-core/") and "/mean@" in metric


def test_ppo_with_a_reward_model_raises_the_positive_rate(train_as_given, tmp_path):
    train_as_given([f"trainer.default_local_dir={tmp_path}", f"trainer.validation_data_dir={tmp_path}"], "sentiment")
    answers = [Run(tmp_path).lines(f"{step}.jsonl") for step in (0, 24)]
    before, after = (sum(line["score"] > 0.5 for line in lines) / len(lines) for lines in answers)
    print(f"Positive: {before:.2f} -> {after:.2f}")
    assert after - before >= 0.25


@pytest.mark.skipif(not GSM8K.is_dir(), reason="GSM8K is not in ../shared/data")
@pytest.mark.parametrize("estimator", ["grpo", "gae"])
def test_three_steps_on_gsm8k_with_two_workers(estimator, train_as_given, tmp_path):
    assert main(["data", "gsm8k", "--source", str(GSM8K), "--out", str(tmp_path)]) == 0
    settings = [f"data.train_files={tmp_path}/train.parquet", f"data.val_files={tmp_path}/test.parquet"]
    settings += [f"{MODEL}.path=HuggingFaceTB/SmolLM2-135M-Instruct", f"algorithm.adv_estimator={estimator}"]
    settings += ["data.train_batch_size=2", f"{ACTOR}.ppo_mini_batch_size=2", f"{ROLLOUT}.n=2"]
    settings += ["data.max_response_length=32", "data.val_max_samples=4", f"{ACTOR}.entropy_coeff=0.001"]
    settings += ["trainer.device=cpu", "trainer.n_gpus_per_node=2", "trainer.total_training_steps=3"]
    train_as_given([*settings, f"trainer.default_local_dir={tmp_path}/run"], "gsm8k", fresh=True)
    first, *steps = Run(tmp_path / "run").metrics
    assert "val-core/openai/gsm8k/acc/mean@1" in first
    assert [line["actor/grad_norm"] > 0 for line in steps] == [True] * 3
    assert max(line["training/rollout_log_probs_diff_max"] for line in steps) < 1e-3


WEATHER = '''
import zlib
from verl_lite import function_tool

@function_tool
def get_weather(city: str) -> str:
    """Give the present weather in a city.

    Args:
        city: The city's name.
    """
    return f"{city}: {len(city) + 11} degrees and sunny"

def compute_score(solution_str):
    return zlib.crc32(solution_str.encode()) % 100 / 100
'''
WITH_A_TOOL = [f"{MODEL}.lora_rank=8", f"{MODEL}.target_modules=[q_proj,v_proj]", "data.max_response_length=96"]
PUBLISHED = {
    "GRPO": ("HuggingFaceTB/SmolLM2-360M-Instruct", ["algorithm.adv_estimator=grpo"]),
    "PPO": ("HuggingFaceTB/SmolLM2-360M-Instruct", ["algorithm.adv_estimator=gae"]),
    "LoRA and a tool": ("ibm-granite/granite-3.1-1b-a400m-instruct", ["algorithm.adv_estimator=grpo", *WITH_A_TOOL]),
}


@pytest.mark.parametrize("case", PUBLISHED)
def test_a_published_checkpoint_trains_from_its_hub_name_and_its_export_generates(case, train_as_given, tmp_path):
    name, settings = PUBLISHED[case]
    questions = [[{"role": "user", "content": f"What is the weather in {city}?"}] for city in ("Paris", "Nairobi")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"prompt": one}) + "\n" for one in questions))
    (tmp_path / "task.py").write_text(WEATHER)
    if "tool" in case:
        settings = [*settings, f"{ROLLOUT}.multi_turn.function_tool_path={tmp_path}/task.py"]
    common = [f"{MODEL}.path={name}", f"data.train_files={tmp_path}/rows.jsonl", "data.val_files=null"]
    common += [f"reward.custom_reward_function.path={tmp_path}/task.py", "data.max_response_length=24"]
    common += ["data.train_batch_size=2", f"{ACTOR}.ppo_mini_batch_size=2", f"{ROLLOUT}.n=2", f"{ACTOR}.optim.lr=1e-5"]
    common += ["trainer.device=cpu", "trainer.total_training_steps=1", f"trainer.default_local_dir={tmp_path}/run"]
    train_as_given([*common, f"trainer.rollout_data_dir={tmp_path}/run/rollouts", *settings], fresh=True)
    run = Run(tmp_path / "run")
    (metrics,) = run.metrics
    assert metrics["actor/grad_norm"] > 0 and metrics["training/rollout_log_probs_diff_max"] < 1e-3
    if "tool" in case:
        assert metrics["tools/call_frequency"] > 0
        assert any("degrees and sunny" in str(line["messages"]) for line in run.responses())
    gap = gap_to_stock_log_probs(name, run.responses())
    print(f"{name}: the trainer's log-probs are within {gap:.1e} of stock transformers'")
    assert gap < 1e-3

    assert main(["export", str(run.folder), "--out", str(tmp_path / "out")]) == 0
    generator = transformers.pipeline("text-generation", str(tmp_path / "out"))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    assert "Paris" in generator(question, max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]["content"]
    trained = "model.layers.0.self_attn.q_proj.weight"
    before = plain.load(name).get_parameter(trained)
    assert relative_gap({"": generator.model.get_parameter(trained)}, {"": before}) > 0


@torch.no_grad()
def gap_to_stock_log_probs(name, lines):
    """The trainer's engine on the run's own samples, packed as the run packs them."""
    columns = {key: Ragged.from_rows([line[key] for line in lines], "int32") for key in ("prompt_ids", "response_ids")}
    batch = Batch(columns).with_columns(prefix=np.arange(len(lines)) // 2)
    engine = Engine(EngineSpec(PolicyHead, ModelConfig(path=name), torch.device("cpu"), torch.float32))
    ours = engine.forward(batch, PassPlan(max_rows=4))["log_probs"].values
    del engine
    stock = plain.load(name)
    expected = [plain.log_probs_and_entropy(stock, line["prompt_ids"], line["response_ids"])[0] for line in lines]
    return float(np.abs(ours - torch.cat(expected).numpy()).max())
