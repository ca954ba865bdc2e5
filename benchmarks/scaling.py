"""How time and memory grow with the batch, the vocabulary, the ranks, the steps and the data."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import cycle, islice
from statistics import mean, median

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.instant_workers import time_steps
from benchmarks.measure import GIB, TRAINER, print_table, run_parts, watch_run
from benchmarks.workload import MODEL_NAME, NO_SAVE, W, gsm8k_rows, our_overrides, write_prompts
from tests.runs import ACTOR, MODEL, ROLLOUT, VARIED
from tests.tiny import Tiny, save_rows
from verl_lite.config.roles import ModelConfig
from verl_lite.controller import RayWorkerGroup, register
from verl_lite.engine.engine import Engine, EngineSpec
from verl_lite.engine.heads import PolicyHead
from verl_lite.models.loading import empty_model, load_model_config, silence_transformers

UPDATE_PEAK = "perf/peak_memory_gb/update_actor"
# With glibc's defaults the resident set follows what is in use.
HONEST_MALLOC = {"MALLOC_MMAP_MAX_": "65536", "MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_TRIM_THRESHOLD_": "0"}
HONEST_MALLOC["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=0"


def tiny_run(tiny, name, *settings, **how):
    folder = tiny.folder / name
    return watch_run([*TRAINER, *tiny.overrides(folder, *VARIED, *settings)], folder, **how)


def batch(folder):
    """Workload W, and the same with 10 times the prompts. Memory is the worker's peak in the first step."""
    prompts, rows = write_prompts(folder / "prompts.jsonl", gsm8k_rows(folder), W.prompts * 20), []
    for factor, steps in ((1, 3), (10, 1)):
        run = folder / str(factor)
        lines = watch_run(
            [*TRAINER, *our_overrides(replace(W, prompts=W.prompts * factor), prompts, steps, run), NO_SAVE], run
        ).metrics
        peaks = [f"{lines[0][f'perf/peak_memory_gb/{phase}']:.2f}" for phase in ("gen", "update_actor")]
        lines = lines[1:] or lines  # The large batch has no warm-up, which counts against it.
        tokens = mean(line["response_length/mean"] for line in lines) * W.prompts * factor * 8
        seconds = mean(line["timing_s/step"] for line in lines)
        rows.append([W.prompts * factor, f"{tokens:,.0f}", f"{seconds / tokens * 1000:.1f}", *peaks])
    print_table(["Prompts", "Response tokens", "ms a token", "Generate GiB", "Update GiB"], rows)


def vocabulary(folder):
    """The tiny model with a large vocabulary, and 8,192 response tokens in one micro-batch."""
    rows = []
    for size in (64_000, 128_000):
        tiny = Tiny.create(folder / str(size), vocab_size=size, hidden_size=32)
        settings = ["data.max_response_length=128", f"{ROLLOUT}.n=8", f"{ROLLOUT}.ignore_eos=true"]
        settings += [f"{ACTOR}.entropy_coeff=0.01", "trainer.total_training_steps=1"]
        peak = tiny_run(tiny, "run", *settings).metrics[-1][UPDATE_PEAK]
        rows.append([f"{size:,}", f"{8192 * size * 4 / GIB:.2f}", f"{peak:.2f}"])
    print_table(["Vocabulary", "Tokens x vocabulary, GiB", "Update GiB"], rows)


def ulysses(folder):
    """Four ranks, each group with one 8,192-token sequence at a time. Activations are the update's peak less idle."""
    shape = {"num_hidden_layers": 4, "intermediate_size": 2048, "max_position_embeddings": 9000}
    tiny = Tiny.create(folder, **shape)
    settings = [f"{MODEL}.enable_gradient_checkpointing=false", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1"]
    settings += ["data.train_batch_size=2", f"{ROLLOUT}.n=2", "data.max_prompt_length=8200"]
    settings += [f"{ACTOR}.entropy_coeff=0.01", "trainer.total_training_steps=1", "trainer.n_gpus_per_node=4"]

    def peak(size, tokens):
        prompts = save_rows(folder / f"{tokens}.jsonl", [letter * tokens for letter in "ab"])
        own = [f"data.train_files={prompts}", f"{ACTOR}.ulysses_sequence_parallel_size={size}"]
        return tiny_run(tiny, f"{size}-{tokens}", *settings, *own, env=HONEST_MALLOC).metrics[-1][UPDATE_PEAK]

    idle = peak(1, 4)
    rows = [[size, f"{peak(size, 8186) - idle:.2f}"] for size in (1, 2, 4)]
    print_table(["Ulysses size", "Activations a rank, GiB"], rows)


def loading(folder):
    """The most private memory that a rank gains while it loads SmolLM2-135M, which is 0.50 GiB in fp32."""
    rows = []
    for ranks in (1, 2, 4):
        with RayWorkerGroup({"loader": Loader}, workers_per_node=ranks, env=HONEST_MALLOC) as group:
            grown = group["loader"].load()
        rows.append([ranks, f"{max(grown):.2f}", f"{sum(grown):.2f}"])
    print_table(["Ranks", "A rank, GiB", "All ranks, GiB"], rows)


class Loader:
    @register(slow=True)
    def load(self):
        silence_transformers()
        source, seen = ModelConfig(path=MODEL_NAME), []
        empty_model(PolicyHead.auto_class, load_model_config(source), False)  # So that imports are not counted.
        with ThreadPoolExecutor() as threads:
            built = threads.submit(Engine, EngineSpec(PolicyHead, source, torch.device("cpu"), torch.float32))
            while not built.done():
                memory = psutil.Process().memory_info()
                seen.append(memory.rss - memory.shared)
                time.sleep(0.005)
        built.result()
        return (max(seen) - seen[0]) / GIB


def steps(folder):
    """All processes together over 500 PPO steps of the tiny model."""
    settings = ["algorithm.adv_estimator=gae", "trainer.total_training_steps=500", "trainer.test_freq=50"]
    run = tiny_run(Tiny.create(folder), "run", *settings, memory_every_s=1)
    by_step = {step: gib for step, gib in zip(run.steps_at_sample, run.memory_gib, strict=True) if 0 < step < 500}
    nearest = [min(by_step, key=lambda step: abs(step - wanted)) for wanted in (50, 150, 250, 350, 490)]
    print_table(["Step", *nearest], [["GiB", *(f"{by_step[step]:.3f}" for step in nearest)]])


def driver(_folder, responses=8192, length=4096, ranks=256):
    """The real step over stand-in workers that answer at once: 8,192 responses of 4,096 tokens on 256 ranks."""
    cases = {"GRPO with a KL loss": ["algorithm.adv_estimator=grpo", f"{ACTOR}.use_kl_loss=true"]}
    cases["PPO with a KL penalty"] = ["algorithm.use_kl_in_reward=true"]
    times = {name: time_steps(settings, responses, length, ranks) for name, settings in cases.items()}
    rows = [[name, *(f"{pick(seconds):.2f}" for pick in (median, min, max))] for name, seconds in times.items()]
    print_table(["Step", "Median s", "Fastest", "Slowest"], rows)


def preflight(folder):
    """`verl-lite check` on GSM8K rows, with SmolLM2's tokenizer."""
    originals, rows = gsm8k_rows(folder), []
    for count in (8, 7_500, 75_000):
        pq.write_table(pa.Table.from_pylist(list(islice(cycle(originals), count))), folder / "rows.parquet")
        settings = [f"{MODEL}.path={MODEL_NAME}", f"data.train_files={folder}/rows.parquet", "data.val_files=null"]
        settings += ["data.train_batch_size=8", f"{ACTOR}.ppo_mini_batch_size=8", f"trainer.default_local_dir={folder}"]
        rows.append([f"{count:,}", *time_and_peak("check", *settings)])
    rows.append(["`--config-only`", *time_and_peak("check", "--config-only", *settings)])
    print_table(["Rows", "Seconds", "Peak GiB"], rows)


def time_and_peak(*arguments):
    """A fresh parent, because a child's peak starts from its parent's."""
    script = """
import resource, subprocess, sys
subprocess.run([sys.executable, "-m", "verl_lite", *sys.argv[1:]], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
    start = time.perf_counter()
    peak_kib = int(subprocess.check_output([sys.executable, "-c", script, *arguments]))
    return f"{time.perf_counter() - start:.1f}", f"{peak_kib * 1024 / GIB:.2f}"


if __name__ == "__main__":
    run_parts([driver, batch, vocabulary, ulysses, loading, steps, preflight], __doc__)
