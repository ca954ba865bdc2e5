"""TRL's GRPOTrainer on a workload: `trl_run WORKLOAD VARIANT MODEL PROMPTS STEPS FOLDER`."""

import json
import sys
import time
from collections import Counter
from pathlib import Path

import torch
from datasets import Dataset, Image
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import rewards
from benchmarks.workload import LEARNING_RATE, PICTURES, TRL_VARIANTS, WORKLOADS


class Log(TrainerCallback):
    """Writes metrics.jsonl under verl_lite's names."""

    def __init__(self, folder):
        self.file, self.step = folder / "metrics.jsonl", Counter()

    def on_step_end(self, args, state, control, **_):
        with self.file.open("a") as file:
            file.write(json.dumps(self.step) + "\n")
        self.step.clear()


def main(workload, variant, model, prompts_file, steps, folder):
    log, on_gpu = Log(folder), torch.cuda.is_available()

    class TimedTrainer(GRPOTrainer):
        def _generate(self, *args, **kwargs):
            start = time.perf_counter()
            result = super()._generate(*args, **kwargs)
            log.step["timing_s/gen"] += time.perf_counter() - start
            log.step["perf/total_num_tokens"] += sum(len(ids) for part in result[:2] for ids in part)
            return result

    def score(completions, reward_model, **_):
        pairs = zip(completions, reward_model, strict=True)
        return [getattr(rewards, workload.reward)(chat[0]["content"], answer["ground_truth"]) for chat, answer in pairs]

    config = GRPOConfig(
        output_dir=str(folder),
        model_init_kwargs={"dtype": "float32"},
        use_cpu=not on_gpu,
        bf16=on_gpu,
        per_device_train_batch_size=workload.micro_batch,
        gradient_accumulation_steps=workload.prompts * workload.samples // workload.micro_batch,
        gradient_checkpointing=False,
        num_generations=workload.samples,
        max_completion_length=workload.new_tokens,
        temperature=1.0,
        beta=0.0,
        learning_rate=LEARNING_RATE,
        shuffle_dataset=False,
        max_steps=steps,
        save_strategy="no",
        report_to="none",
        **variant,
    )
    rows = Dataset.from_list([json.loads(line) for line in prompts_file.read_text().splitlines()])
    options = {}
    if workload is PICTURES:
        rows = rows.cast_column("image", Image())
        options["processing_class"] = AutoProcessor.from_pretrained(
            model, do_image_splitting=False, padding_side="left"
        )
    TimedTrainer(model, reward_funcs=score, args=config, train_dataset=rows, callbacks=[log], **options).train()


if __name__ == "__main__":
    _, name, variant, model, prompts, steps, folder = sys.argv
    main(
        (WORKLOADS | {"pictures": PICTURES})[name],
        TRL_VARIANTS[variant],
        model,
        Path(prompts),
        int(steps),
        Path(folder),
    )
