"""Workload W: SmolLM2-135M-Instruct on GSM8K questions, 4 prompts x 8 responses of up to 64 tokens, one update."""

import json
import os
from pathlib import Path

import pyarrow.parquet as pq
from transformers import AutoTokenizer

from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT
from verl_lite.data.gsm8k import prepare_gsm8k

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS, SAMPLES, NEW_TOKENS, LEARNING_RATE = 4, 8, 64, 1e-6
# TRL is fastest with micro-batches of 4 rows. Our token budget holds one group, if its prompt is no longer than this.
MICRO_BATCH, LONG_QUESTION = 4, 180


def gsm8k_rows(folder):
    """From the original JSONL files in GSM8K_SOURCE or beside the checkout, or else from the hub."""
    source = Path(os.environ.get("GSM8K_SOURCE") or ROOT.parent / "shared" / "data" / "gsm8k")
    prepare_gsm8k(folder, source if source.is_dir() or "GSM8K_SOURCE" in os.environ else None)
    return pq.read_table(folder / "train.parquet").to_pylist()


def write_prompts(path, rows, count, tokens=None):
    """With `tokens`, worked examples go before each question until the prompt is that long."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    lines = []
    for at, row in enumerate(rows[:count]):
        text = row["extra_info"]["question"]
        if tokens:
            solved = [other["extra_info"] for other in rows[count + at * 8 :][:8]]
            examples = tokenizer.encode("".join(f"{one['question']}\n{one['answer']}\n\n" for one in solved))
            bare = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
            text = tokenizer.decode(examples[len(bare["input_ids"]) - tokens :]) + text
        lines.append({"prompt": [{"role": "user", "content": text}], "reward_model": row["reward_model"]})
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def our_overrides(prompts_file, reward, steps, folder, prompts=PROMPTS, prompt_tokens=None):
    """As for TRL, gradient checkpointing is off."""
    return [
        f"{MODEL}.path={MODEL_NAME}",
        f"{MODEL}.enable_gradient_checkpointing=false",
        f"{ACTOR}.ppo_max_token_len_per_gpu={(prompt_tokens or LONG_QUESTION) + SAMPLES * (NEW_TOKENS + 1)}",
        f"{ACTOR}.ppo_mini_batch_size={prompts}",
        f"{ACTOR}.optim.lr={LEARNING_RATE}",
        f"{ROLLOUT}.name=hf",
        f"{ROLLOUT}.n={SAMPLES}",
        "algorithm.adv_estimator=grpo",
        f"data.train_files={prompts_file}",
        "data.val_files=null",
        "data.shuffle=false",
        f"data.train_batch_size={prompts}",
        "data.max_prompt_length=520",
        f"data.max_response_length={NEW_TOKENS}",
        f"reward.custom_reward_function.path={Path(__file__).with_name('rewards.py')}",
        f"reward.custom_reward_function.name={reward}",
        f"trainer.total_training_steps={steps}",
        f"trainer.default_local_dir={folder}",
    ]
