"""Watches a training process from outside, and prints tables."""

import argparse
import contextlib
import os
import platform
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import psutil

from tests.runs import ROOT, Run, process_tree

GIB = 1 << 30
TRAINER = (sys.executable, "-m", "verl_lite.main_ppo")


@dataclass(frozen=True)
class Measured:
    """`seconds` is the wall time from each line of metrics to the next, so it leaves out the first step."""

    metrics: list[dict]
    seconds: list[float]
    memory_gib: list[float]
    steps_at_sample: list[int]


def watch_run(command, folder, env=None, memory_every_s=10.0):
    """Reading the memory takes time from the run, so it is done seldom."""
    folder.mkdir(parents=True, exist_ok=True)
    log, metrics, arrivals, memory, sampled_at = folder / "log", folder / "metrics.jsonl", [], [], 0.0
    with log.open("w") as output:
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
        process = subprocess.Popen(command, stdout=output, stderr=subprocess.STDOUT, env=environment)
    while process.poll() is None:
        time.sleep(0.1)
        lines = metrics.read_bytes().count(b"\n") if metrics.exists() else 0
        arrivals += [time.monotonic()] * (lines - len(arrivals))
        if time.monotonic() - sampled_at > memory_every_s:
            memory.append((tree_memory_gib(process.pid), lines))
            sampled_at = time.monotonic()
    if process.returncode:
        sys.exit(f"{command[:3]} ended with {process.returncode}:\n{log.read_text()[-3000:]}")
    seconds = [later - earlier for earlier, later in pairwise(arrivals)]
    return Measured(Run(folder).metrics, seconds, *map(list, zip(*memory, strict=True)))


def tree_memory_gib(pid):
    """Proportional set size, which counts a page that processes share once."""
    total = 0
    for process in process_tree(pid):
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / GIB


def describe_machine():
    import torch

    cpuinfo = Path("/proc/cpuinfo")
    names = [line for line in cpuinfo.read_text().splitlines() if "model name" in line] if cpuinfo.exists() else []
    cpu = names[0].partition(": ")[2] if names else platform.processor()
    gpu = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    return f"{len(os.sched_getaffinity(0))} cores of {cpu}, {gpu}, torch {torch.__version__}"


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
