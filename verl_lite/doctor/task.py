"""A small random model, prompts and a reward, and the config that trains on them with the user's hardware keys."""

import json
import zlib
from pathlib import Path

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from verl_lite.config.keys import is_set, value_of
from verl_lite.config.plan import ROLLOUT, ceil_div
from verl_lite.config.roles import ACTOR
from verl_lite.config.schema import Config
from verl_lite.preflight.settle import settle_hardware

MODEL = "actor_rollout_ref.model"
# These keys describe the machine, or turn a fast path off. The user's other keys describe a task, and are left out.
TAKEN = (
    *(f"trainer.{name}" for name in ("device", "nnodes", "n_gpus_per_node", "precision", "use_triton")),
    *(f"watchdog.{name}" for name in ("stall_timeout_s", "startup_timeout_s", "cluster_timeout_s")),
    f"{MODEL}.external_lib",
    f"{ACTOR}.use_torch_compile",
    f"{ROLLOUT}.enforce_eager",
    f"{ROLLOUT}.engine_kwargs.vllm",
    "ray_kwargs.ray_init.runtime_env.env_vars",
)
VOCABULARY = 512
# Its heads have the size that most published models have, so the kernels are built as they will be for those.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 128}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
STEPS = 3


def save_task(folder: Path) -> None:
    words = {"<unknown>": 0, "<end>": 1} | {f"w{number}": number for number in range(2, VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    wrapped.save_pretrained(folder / "model")
    config = transformers.AutoConfig.for_model("llama", vocab_size=VOCABULARY, eos_token_id=1, **SHAPE, **HEADS)
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")


def task_config(given: Config, folder: Path) -> Config:
    """Synchronous GRPO on the built-in engine, on all the workers that `given` asks for."""
    values = {key: value_of(given, key) for key in TAKEN if is_set(given, key)}
    config = Config().with_values({"watchdog.stall_timeout_s": 60, f"{ROLLOUT}.name": "hf"} | values)
    config = settle_hardware(config)
    if config.trainer.device == "cpu" and config.trainer.world_size == 1 and not given.trainer.n_gpus_per_node:
        config = config.with_values({"trainer.n_gpus_per_node": 2})  # One rank would have no collectives to try.
    prompts = ceil_div(4, config.trainer.world_size) * config.trainer.world_size
    return config.with_values(
        {
            f"{MODEL}.path": str(folder / "model"),
            "data.train_files": str(_save_prompts(folder / "prompts.jsonl", STEPS * prompts)),
            "data.val_files": None,
            "data.train_batch_size": prompts,
            "data.max_prompt_length": 16,
            "data.max_response_length": 20,
            f"{ACTOR}.ppo_mini_batch_size": prompts,
            f"{ACTOR}.optim.lr": 1e-3,
            f"{ROLLOUT}.n": 4,
            "algorithm.adv_estimator": "grpo",
            "trainer.total_training_steps": STEPS,
            "trainer.save_freq": STEPS,
            "trainer.default_local_dir": str(folder / "run"),
            "reward.num_workers": 1,
        }
    )


def any_score(solution_str: str) -> float:
    """It differs between responses, so every step has a gradient."""
    return zlib.crc32(solution_str.encode()) % 100 / 100


def _save_prompts(path: Path, count: int) -> Path:
    random = np.random.default_rng(0)
    prompts = [random.integers(2, VOCABULARY, size=random.integers(3, 16)) for _ in range(count)]
    rows = [{"prompt": " ".join(f"w{token}" for token in prompt)} for prompt in prompts]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
