"""Whole runs with the fast paths forced on, with real workers and real Inductor."""

import pytest

from tests import plain
from tests.runs import ACTOR, MODEL, ROLLOUT, VARIED, relative_gap

pytestmark = pytest.mark.kernels
ONE_STEP = (*VARIED, "trainer.total_training_steps=1", "trainer.save_freq=1", f"{ACTOR}.optim.clip_grad=1e9")
COMPILED = f"{ACTOR}.use_torch_compile=true"


def gap_to_plain(run, tiny):
    lines = run.responses()
    return relative_gap(run.first_gradient(), plain.policy_gradient(tiny.model, lines, plain.grpo_advantages(lines)))


def test_inductor_under_fsdp_ulysses_and_recomputation(train, tiny, caplog):
    caplog.set_level("INFO")
    layout = [f"{ACTOR}.ulysses_sequence_parallel_size=2", f"{ACTOR}.ppo_max_token_len_per_gpu=30"]
    run = train(*ONE_STEP, COMPILED, *layout, f"{ACTOR}.fsdp_config.keep_gathered=true", workers=2, fresh=True)
    assert "The actor runs with cpu_flash attention, compiled layers." in caplog.text and " is off" not in caplog.text
    assert gap_to_plain(run, tiny) < 1e-4


def test_the_triton_kernels(train, tiny, caplog):
    caplog.set_level("INFO")
    small = ["data.train_batch_size=1", f"{ROLLOUT}.n=2", f"{MODEL}.enable_gradient_checkpointing=false"]
    run = train(*ONE_STEP, *small, "trainer.use_triton=true", fresh=True)
    assert "The actor runs with triton_flash attention, fused log-probs." in caplog.text
    assert "The rollout runs with sdpa in prefill, Triton attention." in caplog.text
    assert run.responses() == train(*ONE_STEP, *small).responses()
    assert gap_to_plain(run, tiny) < 1e-4


def test_with_no_compiler_two_ranks_and_three_models_warn_once_and_train(train, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    settings = [
        f"{MODEL}.external_lib=tests.kernels.no_compiler",
        f"{ACTOR}.use_kl_loss=true",
        "algorithm.adv_estimator=gae",
    ]
    run = train(*ONE_STEP, COMPILED, *settings, workers=2, fresh=True)
    (warning,) = [event["message"] for event in run.lines("events.jsonl") if event["kind"] == "warning"]
    assert warning.startswith("torch.compile of the trained") and "No working C++ compiler" in warning
    assert run.metrics[0]["actor/grad_norm"] > 0
