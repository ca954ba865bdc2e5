"""A tiny random model and a task that it can learn: given three letters and `>`, answer the first letter and stop."""

import itertools
import json
import random
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = ["<pad>", "<eos>", ">", *"abcdefg"]
EOS = 1
SHAPE = {
    "vocab_size": len(WORDS),
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,  # The least that vLLM takes.
    "max_position_embeddings": 256,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": EOS,
}
REWARDS = """
import asyncio, zlib

def compute_score(solution_str, ground_truth, extra_info):
    words = solution_str.split()
    return 0.5 * (words[:1] == [ground_truth]) + 0.5 * (len(words) == 1 and not extra_info["truncated"])

def varied(solution_str):
    return zlib.crc32(solution_str.encode()) % 100 / 100

async def slow_for_g(solution_str, ground_truth, seconds=0.5):
    await asyncio.sleep(seconds * (ground_truth == "g"))
    return varied(solution_str)

def in_parts(solution_str, ground_truth):
    words = solution_str.split()
    right = words[:1] == [ground_truth]
    return {"score": varied(solution_str), "words": len(words), "acc": right, "pred": "".join(words[:1])}

def constant(solution_str):
    return 0.35
"""


def save_model(folder, model_type="llama", seed=0, auto_class=transformers.AutoModelForCausalLM, **shape):
    torch.manual_seed(seed)
    transformers.logging.disable_progress_bar()
    auto_class.from_config(transformers.AutoConfig.for_model(model_type, **SHAPE | shape)).save_pretrained(folder)
    return save_tokenizer(folder)


def save_tokenizer(folder):
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<pad>")
    tokenizer.save_pretrained(folder)
    return Path(folder)


def save_rows(path, prompts):
    rows = [
        {"prompt": " ".join([*letters, ">"]), "data_source": "copy", "reward_model": {"ground_truth": letters[0]}}
        for letters in prompts
    ]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


@dataclass(frozen=True)
class Tiny:
    folder: Path

    @classmethod
    def create(cls, folder, **shape):
        folder = Path(folder)
        save_model(folder / "model", **shape)
        prompts = list(itertools.product("abcdefg", repeat=3))
        random.Random(0).shuffle(prompts)
        save_rows(folder / "val.jsonl", prompts[:43])
        save_rows(folder / "train.jsonl", prompts[43:])
        save_rows(folder / "uneven.jsonl", [(letters * 3)[: 1 + at % 7] for at, letters in enumerate(prompts[:40])])
        (folder / "rewards.py").write_text(REWARDS)
        return cls(folder)

    @property
    def model(self):
        return self.folder / "model"

    def overrides(self, run_dir, *more):
        """A short GRPO run on one CPU worker. Later overrides win."""
        return [
            f"actor_rollout_ref.model.path={self.model}",
            f"data.train_files={self.folder}/train.jsonl",
            f"data.val_files={self.folder}/val.jsonl",
            f"reward.custom_reward_function.path={self.folder}/rewards.py",
            f"trainer.default_local_dir={run_dir}",
            "data.max_prompt_length=8",
            "data.max_response_length=3",
            "data.train_batch_size=8",
            "actor_rollout_ref.actor.ppo_mini_batch_size=${data.train_batch_size}",
            "actor_rollout_ref.actor.optim.lr=1e-3",
            "actor_rollout_ref.rollout.n=4",
            "algorithm.adv_estimator=grpo",
            "trainer.device=cpu",
            "trainer.total_training_steps=2",
            "trainer.val_before_train=false",
            "trainer.save_last=false",
            *more,
        ]


def save_moe_with_a_router_bias(folder):
    """A GLM-4 MoE. The bias is a buffer in transformers, and it decides which experts run."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1, "moe_intermediate_size": 64}
    experts["num_mtp_layers"] = 0
    save_model(folder, "glm4_moe", **experts, first_k_dense_replace=1, n_group=1, topk_group=1, initializer_range=0.1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    model.model.layers[1].mlp.gate.e_score_correction_bias.copy_(torch.tensor([3.0, 0.001, 0.0, -3.0]))
    model.save_pretrained(folder)
    return Path(folder)
