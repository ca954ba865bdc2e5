"""The pre-flight's estimate against the peak on fake tensors. With `-rP`, each test shows its figures."""

import json
import subprocess
import sys

import pytest

from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT
from tests.simulated.shapes import save_shape

FSDP = f"{ACTOR}.fsdp_config"
RECOMPUTED = [f"{ACTOR}.ppo_max_token_len_per_gpu=16384", f"{FSDP}.keep_gathered=false"]
KEPT = [f"{ACTOR}.ppo_max_token_len_per_gpu=8192", f"{MODEL}.enable_gradient_checkpointing=false"]
SETTINGS = {
    "recomputed": RECOMPUTED,
    "kept": [*KEPT, f"{FSDP}.keep_gathered=true"],
    "offloaded": [*RECOMPUTED, f"{FSDP}.param_offload=true", f"{FSDP}.optimizer_offload=true"],
    "offload_policy": [*RECOMPUTED, f"{FSDP}.offload_policy=true"],
    "PPO": [*RECOMPUTED, "algorithm.adv_estimator=gae", f"{ACTOR}.use_kl_loss=true", "critic.fsdp.param_offload=true"],
    "LoRA": [*KEPT, f"{MODEL}.lora_rank=32", f"{ROLLOUT}.max_num_seqs=2048"],
    "replicas and Ulysses": [*RECOMPUTED, f"{FSDP}.fsdp_size=8", f"{ACTOR}.ulysses_sequence_parallel_size=4"],
    "spread": [*RECOMPUTED, f"{ACTOR}.expert_parallel_size=8"],
    "top-p": [*RECOMPUTED, f"{ROLLOUT}.top_p=0.9"],
}


def assert_estimates_hold(cases, folder, most=1.2, **changes):
    lines = []
    for shape, ranks, settings in cases:
        overrides = [f"{MODEL}.path={save_shape(folder / shape, shape, **changes)}", "algorithm.adv_estimator=grpo"]
        overrides += ["trainer.device=cuda", "trainer.precision=bf16", f"trainer.nnodes={max(1, ranks // 8)}"]
        overrides += [f"trainer.n_gpus_per_node={min(ranks, 8)}", "data.max_prompt_length=8", f"{ROLLOUT}.n=32"]
        overrides += ["data.max_response_length=1016", f"{ROLLOUT}.name=hf", f"{ROLLOUT}.enforce_eager=true"]
        lines.append(json.dumps([*overrides, *SETTINGS[settings]]))
    command = [sys.executable, "-m", "tests.simulated.fake_run"]
    output = subprocess.check_output(command, input="\n".join(lines), text=True, cwd=ROOT)
    for case, result in zip(cases, map(json.loads, output.splitlines()), strict=True):
        estimated, measured = result["estimated"], result["measured"]
        print(*case, {name: f"{measured[name]:.1f} GiB, x{estimated[name] / measured[name]:.3f}" for name in measured})
        assert all(estimated[name] >= measured[name] for name in measured), case
        del estimated["generation"], measured["generation"]  # Its KV cache takes whatever is left.
        assert max(estimated.values()) <= most * max(measured.values()), case


@pytest.mark.simulated
def test_at_full_width_and_three_layers(tmp_path):
    """A recomputed layer of experts must not keep its activations."""
    cases = [("0.5B", 8, "kept"), ("7B", 1, "offloaded"), ("32B", 32, "top-p"), ("30B-A3B", 8, "recomputed")]
    cases.append(("30B-A3B", 16, "spread"))
    assert_estimates_hold(cases, tmp_path, num_hidden_layers=3)


@pytest.mark.slow
def test_with_more_ranks_than_experts(tmp_path):
    like_mixtral = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 14336, "num_hidden_layers": 8}
    assert_estimates_hold([("30B-A3B", 32, "recomputed"), ("30B-A3B", 32, "spread")], tmp_path, 1.25, **like_mixtral)


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 8, 32])
@pytest.mark.parametrize("shape", ["0.5B", "7B", "32B"])
def test_at_full_size(shape, ranks, tmp_path):
    assert_estimates_hold([(shape, ranks, "recomputed"), (shape, ranks, "kept")], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        ("7B", 1, "offloaded"),
        ("7B", 1, "offload_policy"),
        ("7B", 1, "LoRA"),
        ("7B", 8, "PPO"),
        ("7B", 32, "replicas and Ulysses"),
        ("30B-A3B", 32, "recomputed"),
    ],
    ids=str,
)
def test_other_settings_at_full_size(case, tmp_path):
    assert_estimates_hold([case], tmp_path)
