"""What workload G would cost a GPU, counted without one."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import describe_machine, print_table
from benchmarks.workload import G
from tests.runs import ROOT

# What an H100 reaches, in FLOP/s of bf16 products and in bytes a second.
PRODUCTS, BANDWIDTH = 790e12, 3.0e12
# A step over 512 rows needs 0.64 ms for its products, and 0.75 ms to read the KV cache.
DECODE_STEP_MS = 1.39


def count(module, model):
    """Each count patches torch, so it has a process of its own."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output([sys.executable, "-m", f"benchmarks.{module}", str(model)], cwd=ROOT, env=env)
    return json.loads(output.splitlines()[-1])


def decoding(folder):
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    result = count("count_decoding", G.save_model(folder / "narrow", **narrow, vocab_size=16))
    print("\n## Decoding: the host's work, and its waits for the device")
    header = ["ms a step, 8 rows", "ms a step, 512 rows", "ms to start and end 512 rows", "Waits a step"]
    print_table(header, [[f"{value:.3f}" for value in result.values()]])
    _, _, start_and_end_ms, _ = result.values()
    floor = G.new_tokens * DECODE_STEP_MS
    return floor, floor + start_and_end_ms


def update(folder):
    result = count("count_update", G.save_model(folder / "model"))
    print("\n## The update: its products and its other traffic, in ms of an H100")
    traffic = {part: size / BANDWIDTH * 1000 for part, size in result["bytes"].items()}
    times = {"Products": result["flops"] / PRODUCTS * 1000, "Other traffic": sum(traffic.values())} | traffic
    print_table(list(times), [[f"{ms:.0f}" for ms in times.values()]])
    return times["Products"], times["Products"] + times["Other traffic"]


def main():
    parts = {"decoding": decoding, "update": update}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        floor, estimate = map(sum, zip(*[parts[name](Path(folder)) for name in arguments.only], strict=True))
    print("\n## Their sum, with each decode step taken at its floor")
    print_table(["Floor ms", "Estimate ms", "Ratio"], [[f"{floor:.0f}", f"{estimate:.0f}", f"{estimate / floor:.2f}"]])


if __name__ == "__main__":
    main()
