"""TRL's GRPOTrainer on a workload: `trl_run WORKLOAD VARIANT MODEL PROMPTS STEPS FOLDER [PROMPTS_A_STEP]`."""

import json
import sys
import time
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from datasets import Dataset, Image
from transformers import AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer

from benchmarks import rewards
from benchmarks.agent import observation_for
from benchmarks.workload import LEARNING_RATE, PICTURES, TRL_VARIANTS, WORKLOADS


class Log(TrainerCallback):
    """Writes metrics.jsonl under verl_lite's names."""

    def __init__(self, folder):
        self.file, self.step = folder / "metrics.jsonl", Counter()

    def on_step_end(self, args, state, control, **_):
        with self.file.open("a") as file:
            file.write(json.dumps(self.step) + "\n")
        self.step.clear()


def episodes(workload, prompts, trainer):
    """Workload A in the manner of TRL's own tool loop: each turn is one batched call on the whole history."""
    tokenizer = trainer.processing_class
    contexts = tokenizer.apply_chat_template(prompts, add_generation_prompt=True)["input_ids"]
    responses, masks = [[] for _ in prompts], [[] for _ in prompts]
    for turn in range(workload.turns):
        histories = [context + response for context, response in zip(contexts, responses, strict=True)]
        replies = trainer._generate_single_turn(histories, None, {}, 1)[0]
        for reply, response, mask in zip(replies, responses, masks, strict=True):
            text = observation_for(tokenizer.decode(reply))["content"]
            between = tokenizer.encode(f"<|im_end|>\n<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n")
            between = between if turn < workload.turns - 1 else []
            response += reply + between
            mask += [1] * len(reply) + [0] * len(between)
    return {"prompt_ids": contexts, "completion_ids": responses, "logprobs": None, "env_mask": masks}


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
        generation_kwargs={"min_new_tokens": workload.new_tokens} if workload.turns > 1 else None,
        **variant,
    )
    rows = Dataset.from_list([json.loads(line) for line in prompts_file.read_text().splitlines()])
    options = {"rollout_func": partial(episodes, workload)} if workload.turns > 1 else {}
    if workload is PICTURES:
        rows = rows.cast_column("image", Image())
        options["processing_class"] = AutoProcessor.from_pretrained(
            model, do_image_splitting=False, padding_side="left"
        )
    TimedTrainer(model, reward_funcs=score, args=config, train_dataset=rows, callbacks=[log], **options).train()


if __name__ == "__main__":
    _, name, variant, model, prompts, steps, folder, *a_step = sys.argv
    chosen = (WORKLOADS | {"pictures": PICTURES})[name]
    main(
        replace(chosen, prompts=int(a_step[0])) if a_step else chosen,
        TRL_VARIANTS[variant],
        model,
        Path(prompts),
        int(steps),
        Path(folder),
    )
