"""`python -m verl_lite.main_ppo trainer.device=cuda` in bf16, with every fast path on, on the simulated device."""

import os
import subprocess
import sys

import pytest

from tests import plain
from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT, VARIED, Run, relative_gap
from verl_lite.data.public_sets import PUBLIC_SETS, write_public_set

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
GSM8K = ROOT.parent / "shared" / "data" / "gsm8k"


def train_on_every_fast_path(overrides, **env):
    command = [sys.executable, "-m", "tests.simulated.launch", "verl_lite.main_ppo", *overrides]
    command += ["trainer.device=cuda", "trainer.n_gpus_per_node=1", f"{MODEL}.external_lib=tests.simulated.plugin"]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0 and "cuda, bf16" in done.stdout and " is off" not in done.stderr
    assert "The actor runs with triton_flash attention, fused log-probs, compiled layers." in done.stderr
    assert "torch_varlen in prefill, Triton attention, compiled layers, compiled sampling, CUDA graphs." in done.stderr


@pytest.mark.skipif(not GSM8K.is_dir(), reason="../shared/data/gsm8k is absent")
def test_smollm2_on_gsm8k(tmp_path):
    """Plain torch stands in for the Triton kernels. The entropy bonus gives a gradient where no answer is right."""
    write_public_set(PUBLIC_SETS["gsm8k"], tmp_path, GSM8K)
    settings = [f"{MODEL}.path=HuggingFaceTB/SmolLM2-135M-Instruct", f"data.train_files={tmp_path}/train.parquet"]
    settings += ["data.val_files=null", "data.train_max_samples=4", "data.train_batch_size=2", f"{ROLLOUT}.n=4"]
    settings += [f"{ACTOR}.ppo_mini_batch_size=2", "data.max_response_length=32", "algorithm.adv_estimator=grpo"]
    settings += [
        f"{ACTOR}.entropy_coeff=0.01",
        "trainer.total_training_steps=2",
        f"trainer.default_local_dir={tmp_path}/run",
    ]
    train_on_every_fast_path(settings)
    metrics = Run(tmp_path / "run").metrics
    print(
        [{name: line[name] for name in ("actor/grad_norm", "training/rollout_log_probs_diff_mean")} for line in metrics]
    )
    assert [line["actor/grad_norm"] > 0 for line in metrics] == [True, True]
    assert max(line["training/rollout_log_probs_diff_mean"] for line in metrics) < 0.05


def test_a_tiny_model_on_the_interpreted_triton_kernels(tiny, tmp_path):
    settings = [
        *VARIED,
        "data.train_batch_size=2",
        "trainer.save_freq=1",
        f"trainer.rollout_data_dir={tmp_path}/rollouts",
    ]
    train_on_every_fast_path(tiny.overrides(tmp_path, *settings, f"{ACTOR}.optim.clip_grad=1e9"), TRITON_INTERPRET="1")
    run = Run(tmp_path)
    expected = plain.policy_gradient(tiny.model, run.responses(), plain.grpo_advantages(run.responses()))
    print(relative_gap(run.first_gradient(), expected))
    assert relative_gap(run.first_gradient(), expected) < 0.05 and len(run.metrics) == 2
