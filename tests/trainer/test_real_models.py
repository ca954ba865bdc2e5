"""Pretrained models from the hub. `make test-slow ARGS=-rP` shows the scores."""

import pytest

from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT, Run
from verl_lite.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
GSM8K = ROOT.parent / "shared" / "data" / "gsm8k"
LORA = [f"{MODEL}.lora_rank=16", f"{ACTOR}.optim.lr=5e-4"]


@pytest.mark.parametrize("settings", [[], LORA], ids=["full", "lora"])
def test_the_quick_start_learns(settings, train_as_given, tmp_path):
    train_as_given([*settings, f"trainer.default_local_dir={tmp_path}"], "quickstart")
    before, *_, after = (score for line in Run(tmp_path).metrics for name, score in line.items() if is_core(name))
    assert after - before >= 0.3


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
