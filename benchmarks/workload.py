"""The benchmarks' workloads: GRPO on GSM8K questions, with one update a step and no KL."""

import json
import os
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow.parquet as pq
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.agent import TURN_TOKENS, TURNS
from tests.runs import ACTOR, MODEL, ROLLOUT, ROOT
from verl_lite.data.public_sets import PUBLIC_SETS, write_public_set

MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
LEARNING_RATE, LONG_QUESTION = 1e-6, 180
NO_SAVE = "trainer.save_last=false"  # A save would be timed with the last step.
QWEN_05B = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24, "num_attention_heads": 14}
QWEN_05B |= {"num_key_value_heads": 2, "vocab_size": 151936, "tie_word_embeddings": True}


@dataclass(frozen=True)
class Workload:
    """`shape` is that of a Qwen2 with random weights, in place of SmolLM2. `micro_batch` is TRL's, in rows."""

    prompts: int = 4
    samples: int = 8
    new_tokens: int = 64
    micro_batch: int = 4
    reward: str = "hashed"
    prompt_tokens: int | None = None
    shape: dict | None = None
    turns: int = 1
    forgets: bool = False

    def save_model(self, folder, **changes):
        """It has no stop token that it is likely to draw, so nearly every response runs to the limit."""
        torch.manual_seed(0)
        config = AutoConfig.for_model("qwen2", **self.shape | changes, eos_token_id=2)
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
        return folder

    def model_in(self, folder):
        if not self.shape:
            return MODEL_NAME
        AutoTokenizer.from_pretrained(MODEL_NAME).save_pretrained(self.save_model(folder))
        return str(folder)


W = Workload()
G = Workload(prompts=64, new_tokens=512, micro_batch=16, shape=QWEN_05B)
A = Workload(new_tokens=TURN_TOKENS, micro_batch=1, turns=TURNS)
# On a CPU, a micro-batch of an agent's sequences has so many tokens. Their activations take about 6 GiB.
AGENT_BUDGET = 4096
PICTURES = Workload(prompts=1, new_tokens=8)
WORKLOADS = {
    "W": W,
    "long": Workload(prompt_tokens=512),
    "sparse": Workload(reward="right_or_wrong"),
    "A": A,
    "A-branch": replace(A, forgets=True),
    "G": G,
    # It runs G's own commands on a CPU, to show that they work. Its figures mean nothing.
    "G-smoke": Workload(2, 4, 8, shape=QWEN_05B | {"num_hidden_layers": 1, "hidden_size": 448}),
}
STATIC, CONTINUOUS = {"cache_implementation": "static"}, {"use_transformers_continuous_batching": True}
# The first is its fastest on a CPU.
TRL_VARIANTS = {
    "static cache": STATIC,
    "dynamic cache": {},
    "continuous batching": CONTINUOUS,
    "static cache, Liger": STATIC | {"use_liger_kernel": True},
    "continuous batching, Liger": CONTINUOUS | {"use_liger_kernel": True},
}


def gsm8k_rows(folder):
    """From the original JSONL files in GSM8K_SOURCE or beside the checkout, or else from the hub."""
    source = Path(os.environ.get("GSM8K_SOURCE") or ROOT.parent / "shared" / "data" / "gsm8k")
    write_public_set(PUBLIC_SETS["gsm8k"], folder, source if source.is_dir() or "GSM8K_SOURCE" in os.environ else None)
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


def our_overrides(workload, prompts_file, steps, folder, model=MODEL_NAME):
    """As for TRL, nothing is recomputed. On a CPU the token budget holds one group; a GPU chooses its own."""
    prompts, budget = (
        workload.prompts,
        (workload.prompt_tokens or LONG_QUESTION) + workload.samples * (workload.new_tokens + 1),
    )
    return [
        *([] if torch.cuda.is_available() else [f"{ACTOR}.ppo_max_token_len_per_gpu={max(budget, 600)}"]),
        f"{MODEL}.path={model}",
        f"{MODEL}.enable_gradient_checkpointing=false",
        f"{ACTOR}.ppo_mini_batch_size={prompts}",
        f"{ACTOR}.optim.lr={LEARNING_RATE}",
        f"{ROLLOUT}.name=hf",
        f"{ROLLOUT}.n={workload.samples}",
        f"{ROLLOUT}.max_num_seqs={max(256, prompts * workload.samples)}",
        "algorithm.adv_estimator=grpo",
        f"data.train_files={prompts_file}",
        "data.val_files=null",
        "data.shuffle=false",
        f"data.train_batch_size={prompts}",
        "data.max_prompt_length=520",
        f"data.max_response_length={workload.new_tokens}",
        f"reward.custom_reward_function.path={Path(__file__).with_name('rewards.py')}",
        f"reward.custom_reward_function.name={workload.reward}",
        f"trainer.total_training_steps={steps}",
        f"trainer.default_local_dir={folder}",
        *(agent_overrides(workload) if workload.turns > 1 else []),
    ]


def agent_overrides(workload):
    return [
        *([] if torch.cuda.is_available() else [f"{ACTOR}.ppo_max_token_len_per_gpu={AGENT_BUDGET}"]),
        f"{ROLLOUT}.multi_turn.agent.path={Path(__file__).with_name('agent.py')}",
        f"+{ROLLOUT}.multi_turn.agent.kwargs.forgets={workload.forgets}",
        f"{ROLLOUT}.ignore_eos=true",
        "data.max_response_length=1100",
        "reward.custom_reward_function.path=null",
    ]
