"""Step time and memory beside TRL's. The two take turns on the same prompts, and each run's first step is not timed."""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import mean

from benchmarks.measure import TRAINER, describe_machine, print_table, watch_run
from benchmarks.workload import PROMPTS, gsm8k_rows, our_overrides, write_prompts

# Name: (the reward, tokens in each prompt).
WORKLOADS = {"W": ("hashed", None), "long": ("hashed", 512), "sparse": ("right_or_wrong", None)}
# TRL is faster with these. Huge pages, which our workers also ask for, did not help it.
TRL_ENV = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36), "HF_HUB_DISABLE_TELEMETRY": "1"}
HEADER = ("Trainer", "Tokens a step", "Generate s", "Rest s", "Step s", "Range s", "Peak GiB")


def compare(name, rows, folder, rounds, steps):
    reward, tokens = WORKLOADS[name]
    prompts = write_prompts(folder / f"{name}.jsonl", rows, PROMPTS * (steps + 1), tokens)
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}
    ours, theirs = [], []
    for turn in range(rounds):
        run, peer = folder / f"{name}-{turn}", folder / f"{name}-{turn}-trl"
        overrides = our_overrides(prompts, reward, steps + 1, run, prompt_tokens=tokens)
        ours.append(watch_run([*TRAINER, *overrides], run, one_gpu))
        command = [sys.executable, "-m", "benchmarks.trl_run", prompts, reward, str(steps + 1), peer]
        theirs.append(watch_run(command, peer, one_gpu | TRL_ENV))

    print(f"\n## {name}")
    print_table(HEADER, [summarise("verl_lite", ours), summarise("TRL", theirs)])
    by_round = ", ".join(f"{mean(b.seconds) / mean(a.seconds):.2f}" for a, b in zip(ours, theirs, strict=True))
    print(f"\nSpeed-up: {step_seconds(theirs) / step_seconds(ours):.2f} (by round: {by_round})")
    print(f"Responses skipped: {metric(ours, 'actor/skipped_responses'):.0%}")
    print(f"Driver, Ray and dispatch: {1 - metric(ours, 'perf/worker_seconds') / step_seconds(ours):.1%} of a step")


def summarise(trainer, runs):
    step, generate = step_seconds(runs), metric(runs, "timing_s/gen")
    seconds = [one for run in runs for one in run.seconds]
    return [
        trainer,
        f"{metric(runs, 'perf/total_num_tokens'):,.0f}",
        *(f"{value:.1f}" for value in (generate, step - generate, step)),
        f"{min(seconds):.1f} to {max(seconds):.1f}",
        f"{max(max(run.memory_gib) for run in runs):.2f}",
    ]


def step_seconds(runs):
    return mean(one for run in runs for one in run.seconds)


def metric(runs, name):
    return mean(line[name] for run in runs for line in run.metrics[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--steps", type=int, default=2, help="timed steps in each run")
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        rows = gsm8k_rows(Path(folder))
        for name in arguments.workloads:
            compare(name, rows, Path(folder), arguments.rounds, arguments.steps)


if __name__ == "__main__":
    main()
