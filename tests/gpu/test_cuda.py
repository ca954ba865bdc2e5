"""Whole runs on CUDA. `make test-gpu` also runs tests/kernels there, and with `ARGS=-rP` shows the step time."""

from importlib.util import find_spec

import pytest
import torch
import torch.distributed as dist

from tests import plain
from tests.controller.faulty import Faulty
from tests.kernels.devices import CUDA, ON_A_GPU
from tests.rollout.engines import assert_as_expected, groups, rollout_on
from tests.runs import ACTOR, MODEL, ROLLOUT, VARIED, ahead, relative_gap
from tests.tiny import save_model
from verl_lite import WorkerError, load_config
from verl_lite.controller import RayWorkerGroup, WatchdogConfig, register
from verl_lite.doctor.examination import Examination
from verl_lite.models import flops
from verl_lite.rollout.hf.graphs import CudaGraphs
from verl_lite.rollout.hf.trials import FastPaths
from verl_lite.rollout.interface import Sampling, generate

pytestmark = [*ON_A_GPU, pytest.mark.usefixtures("two_gpus")]
ONE_STEP = (*VARIED, "trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
WATCHDOG = WatchdogConfig(stall_timeout_s=20)
UNCOMPILED = (f"{ACTOR}.use_torch_compile=false", f"{ROLLOUT}.enforce_eager=true")


@pytest.fixture
def train_on_gpu(train, caplog):
    """A fast path that falls back would pass every other check."""
    caplog.set_level("INFO")
    yield lambda *more, **how: train("trainer.device=cuda", f"{ROLLOUT}.name=hf", *more, fresh=True, **how)
    assert [record.message for record in caplog.get_records("call") if " is off" in record.message] == []


def test_the_doctors_checks(tmp_path):
    """Each fast path and offload against the plain path, every collective, each engine, and a killed rank."""
    results = list(Examination(load_config(["trainer.device=cuda", "trainer.n_gpus_per_node=2"]), tmp_path).results())
    print(*results, sep="\n")
    assert [str(result) for result in results if result.status != "pass"] == [] and len(results) >= 19


class Lagging:
    @register()
    def run(self, cycles):
        """Rank 1's device is busy while its host runs ahead. Rank 0's host waits after the first collective."""
        value, rank = torch.ones(1, device="cuda"), dist.get_rank()
        torch.cuda._sleep(cycles * rank)
        for number in range(4):
            dist.all_reduce(value)
            if number == 3 or not rank:
                value.item()


def test_a_rank_whose_device_lags_is_blamed_only_when_that_device_hangs():
    with RayWorkerGroup({"role": Lagging}, workers_per_node=2, device="cuda", watchdog=WATCHDOG) as group:
        group["role"].run(10**10)
        with pytest.raises(WorkerError, match=r"stalled.*rank 1"):
            group["role"].run(10**11)


def test_a_deadlock_in_backward_is_proven():
    group = RayWorkerGroup({"role": Faulty}, workers_per_node=2, device="cuda", watchdog=WATCHDOG)
    with group, pytest.raises(WorkerError, match=r"deadlock.*rank 1"):
        group["role"].in_backward("cuda")


@pytest.mark.parametrize(
    ("workers", "tolerance", "settings"),
    [
        (2, 0.05, [f"{ACTOR}.ulysses_sequence_parallel_size=2", f"{ACTOR}.ppo_micro_batch_size_per_gpu=5"]),
        (2, 1e-3, ["trainer.precision=fp32", f"{ACTOR}.fsdp_config.keep_gathered=false", *UNCOMPILED]),
        (1, 0.05, [f"{MODEL}.enable_gradient_checkpointing=true", f"{ACTOR}.use_kl_loss=true", f"{ROLLOUT}.top_p=0.9"]),
        (1, 0.05, ["trainer.use_triton=false"]),
    ],
)
def test_the_gradient_is_the_plain_one(workers, tolerance, settings, train_on_gpu, tiny):
    run = train_on_gpu(*ONE_STEP, *settings, workers=workers)
    expected = plain.policy_gradient(tiny.model, run.responses(), plain.grpo_advantages(run.responses()))
    assert relative_gap(run.first_gradient(), expected) < tolerance
    assert run.metrics[0]["training/rollout_log_probs_diff_mean"] < tolerance


def test_offload_frees_the_device_and_leaves_the_results(train_on_gpu, tmp_path):
    model = save_model(tmp_path, hidden_size=1024, intermediate_size=4096)
    settings = [*VARIED, *UNCOMPILED, f"{MODEL}.path={model}", f"{ACTOR}.optim.lr=1e-6", "trainer.save_freq=2"]
    resident = train_on_gpu(*settings)
    offloaded = train_on_gpu(*settings, f"{ACTOR}.fsdp_config={{param_offload: true, optimizer_offload: true}}")
    assert offloaded.metrics[1]["actor/grad_norm"] == pytest.approx(resident.metrics[1]["actor/grad_norm"], rel=0.02)
    assert relative_gap(offloaded.weights(2), resident.weights(2)) < 1e-4
    assert offloaded.metrics[1]["perf/peak_memory_gb/gen"] < resident.metrics[1]["perf/peak_memory_gb/gen"] - 0.2


def test_a_short_run_on_every_fast_path_learns_and_resumes(train_on_gpu, tmp_path, caplog):
    settings = ["data.train_batch_size=16", f"{ROLLOUT}.n=8", f"{ACTOR}.optim.lr=5e-4", "trainer.save_freq=50"]
    for steps in (50, 100):
        run = train_on_gpu(*settings, f"trainer.total_training_steps={steps}", "trainer.test_freq=50", folder=tmp_path)
    assert "The actor runs with triton_flash attention, fused log-probs, compiled layers." in caplog.text
    assert " in prefill, Triton attention, compiled layers, compiled sampling, CUDA graphs." in caplog.text
    assert "sdpa in prefill" not in caplog.text
    seconds = sorted(line["timing_s/step"] for line in run.metrics)[50]
    print(f"Median step on {torch.cuda.get_device_name()}: {seconds * 1000:.0f} ms")
    assert run.metrics[-1]["val-core/copy/acc/mean@1"] >= 0.9
    assert 0 < run.metrics[-1]["perf/mfu/actor"] < 1


def test_weights_reach_a_separate_rollout_over_nccl(train_on_gpu):
    buckets = f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes=0.1"
    run = train_on_gpu(*VARIED, *UNCOMPILED, *ahead("separate_async", 0), buckets, "trainer.total_training_steps=4")
    assert max(line["training/rollout_log_probs_diff_mean"] for line in run.metrics) < 0.05


def test_a_step_that_waits_for_the_device_is_not_captured(tmp_path, caplog):
    """Dynamic RoPE reads the longest position on the host."""
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
    model, requests = save_model(tmp_path, rope_parameters=rope), groups(Sampling(5))
    rollout = rollout_on(model, FastPaths(True, False, CudaGraphs()), CUDA)
    assert rollout.fast_paths == ["Triton attention"] and "CUDA graph is off" in caplog.text
    assert_as_expected(requests, generate(rollout, requests), [plain.load(model)])


def test_a_model_that_cannot_be_packed(train_on_gpu, tmp_path):
    model = save_model(tmp_path, "lfm2", layer_types=["conv", "full_attention"], initializer_range=0.1)
    run = train_on_gpu(*ONE_STEP, f"{MODEL}.path={model}")
    assert run.metrics[0]["training/rollout_log_probs_diff_mean"] < 0.05


def test_a_gpu_with_no_data_sheet_is_measured(monkeypatch):
    monkeypatch.setattr(flops, "DATA_SHEETS", {})
    assert 1e12 < flops.peak_flops.__wrapped__(CUDA, torch.bfloat16) < 1e16


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_vllm_sleeps_and_wakes_with_the_trained_weights(train_on_gpu):
    settings = [f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.gpu_memory_utilization=0.2", *UNCOMPILED]
    run = train_on_gpu(*VARIED, *settings, "trainer.total_training_steps=4")
    assert run.metrics[-1]["perf/peak_memory_gb/update_actor"] < run.metrics[-1]["perf/peak_memory_gb/gen"] / 2
    assert max(line["training/rollout_log_probs_diff_mean"] for line in run.metrics) < 0.05
