"""What a rollout engine needs of a GPU besides its weights. The pre-flight and the built-in engine share these sums."""

from itertools import cycle
from typing import Any

from verl_lite.attention.traits import head_size, kv_heads, layer_configs
from verl_lite.config.roles import RolloutConfig, SamplingConfig
from verl_lite.engine.parity import PACKABLE_LAYERS
from verl_lite.rollout.hf.graphs import MOST_COPIED_EXPERT_BYTES

# Sampling's bytes for each logit, where it is not compiled. Top-p alone ranks the whole vocabulary.
PLAIN_SAMPLING = 14
RANKED_SAMPLING = 44


def row_bytes(config: RolloutConfig, model_config: Any) -> int:
    """What a decode step needs for each row."""
    ranks_all = _ranks_the_vocabulary(config) or _ranks_the_vocabulary(config.val_kwargs)
    return model_config.vocab_size * (RANKED_SAMPLING if ranks_all else PLAIN_SAMPLING)


def decode_bytes(config: RolloutConfig, model_config: Any) -> int:
    """What the largest decode step needs. CUDA graphs keep it for the whole run."""
    total = config.max_num_seqs * row_bytes(config, model_config)
    if getattr(model_config, "num_experts_per_tok", None):
        total += MOST_COPIED_EXPERT_BYTES
    return total


def working_bytes(config: RolloutConfig, model_config: Any) -> int:
    """What decoding and a prefill need."""
    prefill_bytes = config.max_num_batched_tokens * model_config.hidden_size * 64
    return decode_bytes(config, model_config) + prefill_bytes


def cache_bytes(config: RolloutConfig, model_config: Any, weights: float, free: float, total: int) -> int:
    """The engine's share of the device, or what is free if that is less, after its weights and a step's own needs."""
    room = min(config.gpu_memory_utilization * total - weights, 0.9 * free)
    return max(0, int(room) - working_bytes(config, model_config))


def token_bytes(config: RolloutConfig, model_config: Any, width: int) -> int:
    """The size of a token's keys and values on one device, where a number takes `width` bytes."""
    if not hasattr(model_config, "num_attention_heads"):
        return 0
    kinds = getattr(model_config, "layer_types", None) or ["full_attention"] * model_config.num_hidden_layers
    total = 0
    for kind, layer in zip(kinds, cycle(layer_configs(model_config))):
        total += _cached_numbers(config, kind, layer)
    return total * width


def _cached_numbers(config: RolloutConfig, kind: str, layer: Any) -> int:
    """How many numbers one layer keeps for a token."""
    heads = max(1, kv_heads(layer) // config.tensor_model_parallel_size)
    keys_and_values = 2 * heads * head_size(layer)
    if config.name != "vllm":
        return keys_and_values if kind in PACKABLE_LAYERS else 0
    # vLLM keeps only a window of a sliding layer, and keeps a latent as it is.
    if kind != "full_attention":
        return 0
    if getattr(layer, "kv_lora_rank", None):
        return layer.kv_lora_rank + layer.qk_rope_head_dim
    return keys_and_values


def _ranks_the_vocabulary(sampling: SamplingConfig) -> bool:
    return sampling.truncates and sampling.top_k <= 0
