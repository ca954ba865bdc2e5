"""Step time and memory beside TRL's. They take turns on the same prompts, and each run's first step is not timed."""

import argparse
import os
import sys
import tempfile
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from statistics import mean

import torch

from benchmarks.measure import TRAINER, RunFailed, checkout, describe_machine, print_table, watch_run
from benchmarks.roofline import Roofline
from benchmarks.workload import NO_SAVE, TRL_VARIANTS, WORKLOADS, gsm8k_rows, our_overrides, write_prompts
from tests.runs import ROLLOUT

OURS, ON_GPU = "verl_lite", torch.cuda.is_available()
# TRL is faster with these. Huge pages, which our workers also ask for, did not help it.
TRL_ENV = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 36), "HF_HUB_DISABLE_TELEMETRY": "1"}
HEADER = ("Trainer", "Tokens a step", "Generate s", "Rest s", "Step s", "Range s", "Host GiB", "Device GiB")


def trainers(name, workload, model, rows, folder, arguments):
    """For each trainer, a function from a run folder to what was measured there."""
    steps = arguments.steps + 1
    prompts = write_prompts(folder / f"{name}.jsonl", rows, workload.prompts * steps, workload.prompt_tokens)
    one_gpu = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]}

    def watch(command, run, env, cwd=None):
        return watch_run(command, run, one_gpu | env, 2.0, cwd)

    def ours(*more, cwd=None):
        return lambda run: watch([*TRAINER, *our_overrides(workload, prompts, steps, run, model), *more], run, {}, cwd)

    def trl(variant):
        command = [sys.executable, "-m", "benchmarks.trl_run", name, variant, model, prompts, str(steps)]
        return lambda run: watch([*command, run, str(workload.prompts)], run, TRL_ENV)

    chosen = {OURS: ours(NO_SAVE)}
    if ON_GPU and find_spec("vllm"):
        chosen["verl_lite on vLLM"] = ours(NO_SAVE, f"{ROLLOUT}.name=vllm")
    if arguments.baseline:
        package = checkout(arguments.baseline, folder / name)
        saves = any("save_last" in file.read_text() for file in package.rglob("*.py"))  # 0.1.0 has no such key.
        chosen[arguments.baseline] = ours(*[NO_SAVE] * saves, cwd=package)
    variants = list(TRL_VARIANTS)[: None if workload.shape else 1]
    if arguments.no_trl or workload.forgets:  # In TRL, an episode is one sequence.
        variants = []
    return chosen | {f"TRL, {variant}": trl(variant) for variant in variants}


def compare(name, rows, folder, arguments):
    print(f"\n## {name}")
    workload = replace(WORKLOADS[name], prompts=arguments.prompts or WORKLOADS[name].prompts)
    model = workload.model_in(folder / f"{name}-model")
    starters = trainers(name, workload, model, rows, folder, arguments)
    results = {trainer: [] for trainer in starters}
    for turn in range(arguments.rounds):
        for number, trainer in enumerate(list(results)):
            try:
                results[trainer].append(starters[trainer](folder / f"{name}-{turn}-{number}-{len(results)}"))
            except RunFailed as failure:
                if trainer == OURS:
                    raise
                errors = [line for line in str(failure).splitlines() if "Error" in line]
                print(f"{trainer} does not run here: {errors[-1] if errors else failure}")
                del results[trainer]

    print_table(HEADER, [summarise(trainer, runs) for trainer, runs in results.items()])
    ours = results.pop(OURS)
    print()
    for trainer, runs in sorted(results.items(), key=lambda item: step_seconds(item[1])):
        by_round = ", ".join(f"{mean(b.seconds) / mean(a.seconds):.2f}" for a, b in zip(ours, runs, strict=True))
        print(f"Speed-up over {trainer}: {step_seconds(runs) / step_seconds(ours):.2f} (by round: {by_round})")
    print(f"MFU of the update: {metric(ours, 'perf/mfu/actor'):.0%}")
    print(f"Generated tokens a second: {metric(ours, 'perf/generated_tokens_per_second'):,.0f}")
    print(f"Responses skipped: {metric(ours, 'actor/skipped_responses'):.0%}")
    print(f"Driver, Ray and dispatch: {1 - metric(ours, 'perf/worker_seconds') / step_seconds(ours):.1%} of a step")
    print_roofline(Roofline(model), workload, ours, results)


def print_roofline(roofline, workload, ours, others):
    prefilled, generated = metric(ours, "perf/prefill_tokens"), metric(ours, "perf/generated_tokens")
    update = metric(ours, "timing_s/update_actor")
    phases = {
        "Generation": (roofline.generation(workload, prefilled, generated), metric(ours, "timing_s/gen")),
        "Update": (roofline.update(metric(ours, "perf/mfu/actor") * update), update),
    }
    floor = sum(least for least, _ in phases.values())
    phases["Step"] = (floor, step_seconds(ours))
    print(f"Tokens prefilled and generated in a step: {prefilled:,.0f} and {generated:,.0f}")
    print(f"This machine: {roofline.flops / 1e9:,.0f} GFLOP/s and {roofline.bandwidth / 1e9:,.1f} GB/s")
    rows = [[name, f"{least:.1f}", f"{taken:.1f}", f"{least / taken:.0%}"] for name, (least, taken) in phases.items()]
    print_table(("Phase", "Roofline s", "Ours s", "Our share"), rows)
    for trainer, runs in others.items():
        print(f"\nAt the roofline, the speed-up over {trainer} would be {step_seconds(runs) / floor:.2f}")


def summarise(trainer, runs):
    step, generate = step_seconds(runs), metric(runs, "timing_s/gen")
    seconds = [one for run in runs for one in run.seconds]
    return [
        trainer,
        f"{metric(runs, 'perf/total_num_tokens'):,.0f}",
        *(f"{value:.1f}" for value in (generate, step - generate, step)),
        f"{min(seconds):.1f} to {max(seconds):.1f}",
        f"{max(max(run.memory_gib) for run in runs):.2f}",
        f"{max(max(run.device_gib) for run in runs):.1f}" if ON_GPU else "",
    ]


def step_seconds(runs):
    return mean(one for run in runs for one in run.seconds)


def metric(runs, name):
    return mean(line[name] for run in runs for line in run.metrics[1:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=WORKLOADS,
        default=["G"] if ON_GPU else ["W", "long", "sparse", "A", "A-branch"],
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompts", type=int, help="prompts in a step, in place of the workload's")
    parser.add_argument("--steps", type=int, default=8 if ON_GPU else 1, help="timed steps in each run")
    parser.add_argument("--baseline", metavar="COMMIT", help="also run this earlier commit")
    parser.add_argument("--no-trl", action="store_true")
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        rows = gsm8k_rows(Path(folder))
        for name in arguments.workloads:
            compare(name, rows, Path(folder), arguments)


if __name__ == "__main__":
    main()
