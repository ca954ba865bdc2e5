"""Published models' shapes, from their config.json. A folder that holds one passes the pre-flight with no weights."""

from pathlib import Path

from safetensors.torch import save_file
from transformers import AutoConfig

from tests.tiny import save_tokenizer

NAMES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN2 = {"model_type": "qwen2", "vocab_size": 152064, "max_position_embeddings": 32768}
SMALL_QWEN2 = QWEN2 | {"vocab_size": 151936, "tie_word_embeddings": True}
EXPERTS = {"model_type": "qwen3_moe", "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
SHAPES = {
    "0.5B": (SMALL_QWEN2, (896, 4864, 24, 14, 2)),
    "1.5B": (SMALL_QWEN2, (1536, 8960, 28, 12, 2)),
    "7B": (QWEN2, (3584, 18944, 28, 28, 4)),
    "32B": (QWEN2, (5120, 27648, 64, 40, 8)),
    "30B-A3B": (QWEN2 | EXPERTS | {"vocab_size": 151936, "head_dim": 128}, (2048, 6144, 48, 32, 4)),
}


def save_shape(folder, name, **changes):
    common, sizes = SHAPES[name]
    values = common | dict(zip(NAMES, sizes, strict=True)) | changes
    AutoConfig.for_model(**values, eos_token_id=1, pad_token_id=0).save_pretrained(folder)
    save_file({}, Path(folder, "model.safetensors"))
    return save_tokenizer(folder)
