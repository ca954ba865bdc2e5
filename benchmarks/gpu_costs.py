"""What workload G would cost a GPU, counted without one, for this checkout and for an earlier commit."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import RELEASED, checkout, describe_machine, print_table
from benchmarks.workload import G
from tests.runs import ROOT

# What an H100 reaches, in FLOP/s of bf16 products and in bytes a second.
PRODUCTS, BANDWIDTH = 790e12, 3.0e12


def count(module, trees, model):
    """The module runs in each tree's own process, where `verl_lite` is that tree's."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", f"benchmarks.{module}", str(model)]
    outputs = {name: subprocess.check_output(command, cwd=tree, env=env) for name, tree in trees.items()}
    return {name: json.loads(output.splitlines()[-1]) for name, output in outputs.items()}


def decoding(trees, folder):
    narrow = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 1}
    results = count("count_decoding", trees, G.save_model(folder / "narrow", **narrow, vocab_size=16))
    print("\n## Decoding: the host's work, and its waits for the device")
    header = ["Code", "ms a step, 8 rows", "ms a step, 512 rows", "ms to start and end 512 rows", "Waits a step"]
    print_table(header, [[name, *(f"{value:.3f}" for value in result.values())] for name, result in results.items()])
    ours, earlier = results.values()
    # The earlier figure for 512 rows includes arithmetic that a GPU would do, so the one for 8 is the fair bound.
    share = (ours["many"] + ours["fixed"] / G.new_tokens) / earlier["few"]
    print(f"\nA step of 512 rows, with its share of start and end, against the earlier one of 8: 1/{1 / share:.0f}")


def update(trees, folder):
    results = count("count_update", trees, G.save_model(folder / "model"))
    print("\n## The update: its products and its other traffic, in ms of an H100")
    parts = list(dict.fromkeys(part for result in results.values() for part in result["bytes"]))
    rows, others = [], []
    for name, result in results.items():
        other = [result["bytes"].get(part, 0) / BANDWIDTH * 1000 for part in parts]
        others.append(sum(other))
        rows.append([name, *(f"{ms:.0f}" for ms in (result["flops"] / PRODUCTS * 1000, sum(other), *other))])
    print_table(["Code", "Products", "Other traffic", *parts], rows)
    print(f"\nOther traffic, against the earlier: {others[0] / others[1]:.2f}")


def main():
    parts = {"decoding": decoding, "update": update}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", default=RELEASED, help="the earlier commit")
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    arguments = parser.parse_args()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        trees = {"verl_lite": ROOT, arguments.baseline: checkout(arguments.baseline, Path(folder))}
        for name in arguments.only:
            parts[name](trees, Path(folder))


if __name__ == "__main__":
    main()
