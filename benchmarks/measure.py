"""Watches a training process from outside, and prints tables."""

import argparse
import contextlib
import io
import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from tests.runs import ROOT, Run, process_tree

GIB = 1 << 30
RELEASED = "83107f3"
TRAINER = (sys.executable, "-m", "verl_lite.main_ppo")


@dataclass(frozen=True)
class Measured:
    """`seconds` is the wall time from each line of metrics to the next, so it leaves out the first step."""

    metrics: list[dict]
    seconds: list[float]
    memory_gib: list[float]
    steps_at_sample: list[int]
    device_gib: list[float]


class RunFailed(SystemExit):
    """Its message ends with the run's last output."""


def checkout(commit, folder):
    """That commit's package alone. A process that starts in the returned folder imports it in place of ours."""
    archive = subprocess.check_output(["git", "archive", commit, "verl_lite", "configs"], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        files.extractall(folder / commit, filter="data")
    return folder / commit


def watch_run(command, folder, env=None, memory_every_s=10.0, cwd=None):
    """Reading the memory takes time from the run, so it is done seldom."""
    folder.mkdir(parents=True, exist_ok=True)
    log, metrics, arrivals, memory, sampled_at = folder / "log", folder / "metrics.jsonl", [], [], 0.0
    with log.open("w") as output:
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment, cwd=cwd)
    while process.poll() is None:
        time.sleep(0.1)
        lines = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        arrivals += [time.monotonic()] * (lines - len(arrivals))
        if time.monotonic() - sampled_at > memory_every_s:
            memory.append((tree_memory_gib(process.pid), lines, device_memory_gib(environment)))
            sampled_at = time.monotonic()
    if process.returncode:
        raise RunFailed(f"{command[:3]} ended with {process.returncode}:\n{log.read_text()[-3000:]}")
    seconds = [later - earlier for earlier, later in pairwise(arrivals)]
    return Measured(Run(folder).metrics, seconds, *map(list, zip(*memory, strict=True)))


def tree_memory_gib(pid):
    """Proportional set size, which counts a page that processes share once."""
    total = 0
    for process in process_tree(pid):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / GIB


def device_memory_gib(env):
    """All that is in use on the run's GPU, with what its allocators hold. It is 0 where there is none."""
    if not shutil.which("nvidia-smi"):
        return 0.0
    query = ["--query-gpu=memory.used", "--format=csv,noheader,nounits", f"--id={env.get('CUDA_VISIBLE_DEVICES', 0)}"]
    return int(subprocess.check_output(["nvidia-smi", *query]).split()[0]) / 1024


def describe_machine():
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    cpu = names[0].partition(": ")[2] if names else platform.processor()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{len(os.sched_getaffinity(0))} cores of {cpu}, {gpu}, torch {torch.__version__}"


def with_the_workers_malloc():
    """For a benchmark that runs an engine in its own process. glibc reads its settings only as a program starts."""
    from verl_lite.workers.group import TUNED_MALLOC

    if not TUNED_MALLOC.keys() <= os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, TUNED_MALLOC | dict(os.environ))


def run_parts(parts, description):
    """The command line of a benchmark that has several parts. Each gets an empty folder."""
    by_name = {part.__name__: part for part in parts}
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    chosen = parser.parse_args().only
    print(describe_machine())
    for name in chosen:
        print(f"\n## {name}\n{by_name[name].__doc__}", flush=True)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            by_name[name](Path(folder))


def print_table(header, rows):
    print()
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
