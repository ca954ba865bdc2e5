"""Supervised fine-tuning beside TRL's SFTTrainer, on GSM8K conversations of one to four solved problems."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import mean

import torch

from benchmarks.against_trl import TRL_ENV
from benchmarks.measure import describe_machine, print_table, watch_run
from benchmarks.workload import MODEL_NAME, NO_SAVE, gsm8k_rows

BATCH, MAX_LENGTH = 8, 2048
# Packing and padding-free batches need flash-attn. On a CPU, rows of their own are what has no padding.
TRL_MICRO_BATCHES = (1, 2)


def write_conversations(path, rows, count):
    problems, lines = iter(rows), []
    for number in range(count):
        messages = []
        for _ in range((1, 1, 2, 1, 4, 1, 2, 1)[number % 8]):
            problem = next(problems)["extra_info"]
            messages += [{"role": "user", "content": problem["question"]}]
            messages += [{"role": "assistant", "content": problem["answer"]}]
        lines.append(json.dumps({"messages": messages}) + "\n")
    path.write_text("".join(lines))
    return path


def train_with_trl(file, micro_batch, folder):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    from benchmarks.trl_run import Log

    config = SFTConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not torch.cuda.is_available(),
        bf16=torch.cuda.is_available(),
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=BATCH // micro_batch,
        gradient_checkpointing=False,
        assistant_only_loss=True,
        max_length=MAX_LENGTH,
        train_sampling_strategy="sequential",
        num_train_epochs=1,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list([json.loads(line) for line in file.read_text().splitlines()])
    SFTTrainer(MODEL_NAME, args=config, train_dataset=rows, callbacks=[Log(folder)]).train()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after one that is not")
    parser.add_argument("--as-trl", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_trl:
        file, micro_batch, folder = arguments.as_trl
        return train_with_trl(Path(file), int(micro_batch), Path(folder))
    print(describe_machine())
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        file = write_conversations(folder / "chats.jsonl", gsm8k_rows(folder), BATCH * (arguments.steps + 1))
        ours = [f"model.path={MODEL_NAME}", "model.enable_gradient_checkpointing=false", f"data.train_files={file}"]
        ours += [f"data.train_batch_size={BATCH}", f"data.max_length={MAX_LENGTH}", "data.shuffle=false", NO_SAVE]
        ours += ["trainer.total_epochs=1", f"trainer.default_local_dir={folder / 'ours'}"]
        runs = {"verl_lite": watch_run([sys.executable, "-m", "verl_lite.main_sft", *ours], folder / "ours")}
        for size in TRL_MICRO_BATCHES:
            command = [sys.executable, "-m", "benchmarks.sft", "--as-trl", file, str(size), folder / str(size)]
            runs[f"TRL, micro-batches of {size}"] = watch_run(command, folder / str(size), TRL_ENV)
    rows = [
        [name, ", ".join(f"{one:.1f}" for one in run.seconds), f"{mean(run.seconds):.1f}", f"{max(run.memory_gib):.2f}"]
        for name, run in runs.items()
    ]
    return print_table(("Trainer", "Each step, s", "Mean s", "Host GiB"), rows)


if __name__ == "__main__":
    main()
