"""The CUDA checks. `make test-gpu ARGS=-rP` also shows the step time."""

from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from tests import plain
from tests.runs import ACTOR, MODEL, ROLLOUT, VARIED, relative_gap
from tests.tiny import save_model
from verl_lite.controller import RayWorkerGroup, register
from verl_lite.engine import kernels

GPUS = min(torch.cuda.device_count(), 2)
pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not GPUS, reason="no CUDA device is visible")]
ONE_STEP = (*VARIED, "trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")


@pytest.fixture
def train_on_gpu(train):
    return lambda *more, workers=1, **how: train(
        "trainer.device=cuda", f"{ROLLOUT}.name=hf", *more, workers=workers, fresh=True, **how
    )


@pytest.mark.parametrize("kernel", [kernels.torch_varlen, kernels.flash_attn])
def test_a_fused_kernel_agrees_with_sdpa_on_shared_prompts_and_windows(kernel):
    if kernel is kernels.flash_attn and not find_spec("flash_attn"):
        pytest.skip("flash-attn is not installed")
    assert kernels.gap_to_sdpa(kernel, torch.device("cuda"), torch.bfloat16, 64, None) < 0.03


def test_nccl():
    class Summer:
        @register()
        def total(self):
            value = torch.ones(1, device="cuda")
            dist.all_reduce(value)
            return value.item()

    with RayWorkerGroup({"role": Summer}, workers_per_node=GPUS, device="cuda") as group:
        assert group["role"].total() == [GPUS] * GPUS


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-3), ("bf16", 0.05)])
def test_the_gradient_is_the_plain_one(precision, tolerance, train_on_gpu, tiny):
    ulysses = f"{ACTOR}.ulysses_sequence_parallel_size={GPUS}"
    run = train_on_gpu(*ONE_STEP, f"trainer.precision={precision}", ulysses, workers=GPUS)
    expected = plain.policy_gradient(tiny.model, run.responses(), plain.grpo_advantages(run.responses()))
    assert relative_gap(run.first_gradient(), expected) < tolerance


def test_offload_frees_the_device_and_leaves_the_results(train_on_gpu, tmp_path):
    model = save_model(tmp_path, hidden_size=1024, intermediate_size=4096)
    settings = [*VARIED, f"{MODEL}.path={model}", f"{ACTOR}.optim.lr=1e-6", "trainer.save_freq=2"]
    resident = train_on_gpu(*settings)
    offloaded = train_on_gpu(*settings, f"{ACTOR}.fsdp_config={{param_offload: true, optimizer_offload: true}}")
    assert offloaded.metrics[1]["actor/grad_norm"] == pytest.approx(resident.metrics[1]["actor/grad_norm"], rel=0.02)
    assert relative_gap(offloaded.weights(2), resident.weights(2)) < 1e-4
    assert offloaded.metrics[1]["perf/peak_memory_gb/gen"] < resident.metrics[1]["perf/peak_memory_gb/gen"] - 0.2


def test_a_short_run_learns_and_resumes(train_on_gpu, tmp_path):
    settings = ["data.train_batch_size=16", f"{ROLLOUT}.n=8", f"{ACTOR}.optim.lr=5e-4", "trainer.save_freq=50"]
    for steps in (50, 100):
        run = train_on_gpu(*settings, f"trainer.total_training_steps={steps}", "trainer.test_freq=50", folder=tmp_path)
    seconds = sorted(line["timing_s/step"] for line in run.metrics)[50]
    print(f"Median step on {torch.cuda.get_device_name()}: {seconds * 1000:.0f} ms")
    assert run.metrics[-1]["val-core/copy/acc/mean@1"] >= 0.9


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_vllm_sleeps_and_wakes_with_the_trained_weights(train_on_gpu):
    settings = [f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.gpu_memory_utilization=0.2", f"{ROLLOUT}.enforce_eager=true"]
    run = train_on_gpu(*VARIED, *settings, "trainer.total_training_steps=4")
    assert max(line["training/rollout_log_probs_diff_mean"] for line in run.metrics) < 0.05
