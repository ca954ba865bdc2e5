"""Training on pictures: a step beside TRL's, and the driver's memory as the pictures grow."""

import json
import os
import sys
from statistics import mean

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.against_trl import TRL_ENV
from benchmarks.measure import TRAINER, print_table, run_parts, watch_run
from benchmarks.workload import NO_SAVE, PICTURES, VISION_MODEL, our_overrides
from tests.pictures.families import save_vision_model
from verl_lite.utils.pictures import bytes_of_image

TIMED_STEPS = 2
# It runs the command's own main function, and then prints its own memory, which leaves out the workers'.
WITH_MEMORY = """
import atexit, runpy
wanted = ("VmHWM", "VmRSS")
atexit.register(lambda: print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith(wanted))))
runpy.run_module("verl_lite.main_ppo", run_name="__main__")
"""


def rows_of_noise(count, side):
    """Noise does not compress, so a file grows with its pixels."""
    for number in range(count):
        pixels = np.random.default_rng(number).integers(256, size=(side, side, 3), dtype=np.uint8)
        content = [{"type": "image"}, {"type": "text", "text": "What does the picture show?"}]
        row = {"prompt": [{"role": "user", "content": content}], "reward_model": {"ground_truth": "noise"}}
        yield row, Image.fromarray(pixels)


def against_trl(folder):
    """SmolVLM-256M-Instruct with its tower trained: one picture of one tile, and 8 responses of up to 8 tokens."""
    steps = TIMED_STEPS + 1
    with (folder / "rows.jsonl").open("w") as file:
        for number, (row, image) in enumerate(rows_of_noise(PICTURES.prompts * steps, 512)):
            image.save(folder / f"{number}.png")
            file.write(json.dumps(row | {"image": str(folder / f"{number}.png")}) + "\n")
    settings = our_overrides(PICTURES, folder / "rows.jsonl", steps, folder / "ours", VISION_MODEL)
    settings += [NO_SAVE, "+data.mm_processor_kwargs.do_image_splitting=false"]
    trl = [sys.executable, "-m", "benchmarks.trl_run", "pictures", "dynamic cache", VISION_MODEL, folder / "rows.jsonl"]
    runs = {
        "verl_lite": watch_run([*TRAINER, *settings], folder / "ours", memory_every_s=2),
        "TRL": watch_run([*trl, str(steps), folder / "trl"], folder / "trl", TRL_ENV, memory_every_s=2),
    }
    rows = [[name, f"{mean(run.seconds):.1f}", f"{max(run.memory_gib):.2f}"] for name, run in runs.items()]
    print_table(["Trainer", "Step s", "Host GiB"], rows)
    print(f"Speed-up: {mean(runs['TRL'].seconds) / mean(runs['verl_lite'].seconds):.1f}")


def driver_memory(folder):
    """The driver alone over 4 steps of a tiny model, with 512 pictures inside a Parquet file."""
    model = save_vision_model(folder / "model", "Qwen3-VL")
    table = []
    for side in (200, 632):
        path = folder / f"{side}.parquet"
        rows = [row | {"images": [bytes_of_image(image)]} for row, image in rows_of_noise(512, side)]
        pq.write_table(pa.Table.from_pylist(rows), path, row_group_size=100, write_batch_size=1)
        run = folder / str(side)
        watch_run([sys.executable, "-c", WITH_MEMORY, *our_overrides(PICTURES, path, 4, run, model), NO_SAVE], run)
        peak, last = (int(kib) >> 10 for kib in (run / "log").read_text().split()[-2:])
        table.append([f"{side} x {side}", os.path.getsize(path) >> 20, peak, last])
    print_table(["Pixels", "File MiB", "Peak MiB", "MiB at the end"], table)


if __name__ == "__main__":
    run_parts([against_trl, driver_memory], __doc__)
