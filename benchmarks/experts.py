"""Mixtures of experts: what expert parallelism sends and holds at full size, and what replay does on a real model."""

import json
import subprocess
import sys
from statistics import mean

from benchmarks.measure import TRAINER, print_table, run_parts, watch_run
from benchmarks.workload import NO_SAVE, Workload, gsm8k_rows, our_overrides, write_prompts
from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT
from tests.simulated.fake_run import MICRO_BATCHES
from tests.simulated.shapes import save_shape

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SIZES = (1, 8)


def at_full_size(folder):
    """Qwen3-30B-A3B on 16 ranks, on fake tensors: micro-batches of 8,192 tokens, recomputed, with an even load."""
    settings = [f"{MODEL}.path={save_shape(folder, '30B-A3B')}", "algorithm.adv_estimator=grpo", f"{ROLLOUT}.name=hf"]
    settings += ["trainer.device=cuda", "trainer.precision=bf16", "trainer.nnodes=2", "trainer.n_gpus_per_node=8"]
    settings += [f"{ROLLOUT}.n=8"]
    settings += ["data.max_prompt_length=8", "data.max_response_length=8184", f"{ROLLOUT}.enforce_eager=true"]
    settings += [f"{ACTOR}.ppo_max_token_len_per_gpu=8192", f"{ACTOR}.fsdp_config.keep_gathered=false"]
    lines = "\n".join(json.dumps([*settings, f"{ACTOR}.expert_parallel_size={size}"]) for size in SIZES)
    output = subprocess.check_output(
        [sys.executable, "-m", "tests.simulated.fake_run"], input=lines, text=True, cwd=ROOT
    )
    rows = []
    for size, result in zip(SIZES, map(json.loads, output.splitlines()), strict=True):
        figures = (result["sent"] / MICRO_BATCHES, result["measured"]["actor"], result["estimated"]["actor"])
        rows.append([size, *(f"{one:.1f}" for one in figures)])
    print_table(["Expert size", "GiB sent in a micro-batch", "Peak GiB", "Estimated GiB"], rows)


def replay(folder):
    """Granite 3.1 1B-A400M with LoRA, in bf16, on 2 workers at expert size 2: 2 steps of 8 responses of 24 tokens."""
    workload = Workload(prompts=2, samples=4, new_tokens=24)
    prompts = write_prompts(folder / "prompts.jsonl", gsm8k_rows(folder), 2 * workload.prompts)
    rows = []
    for mode in ("disabled", "R3"):
        settings = [*our_overrides(workload, prompts, 2, folder / mode, GRANITE), NO_SAVE, f"{MODEL}.lora_rank=8"]
        settings += ["trainer.device=cpu", "trainer.precision=bf16", "trainer.n_gpus_per_node=2"]
        settings += [f"{ACTOR}.expert_parallel_size=2"]
        lines = watch_run([*TRAINER, *settings, f"{ACTOR}.router_replay.mode={mode}"], folder / mode).metrics
        gaps = [mean(line[f"training/rollout_log_probs_diff_{kind}"] for line in lines) for kind in ("mean", "max")]
        changed = f"{mean(line['actor/router_replay/changed_tokens'] for line in lines):.0%}" if mode == "R3" else ""
        rows.append([mode, *(f"{gap:.4f}" for gap in gaps), changed])
    print_table(["Replay", "Mean gap of the log-probs", "Largest gap", "Tokens routed otherwise"], rows)


if __name__ == "__main__":
    run_parts([at_full_size, replay], __doc__)
