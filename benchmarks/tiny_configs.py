"""Shrinks the default config of any model type in transformers, until a random model of it takes a few megabytes."""

import dataclasses

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM

from verl_lite.models.multimodal import class_for

LAYERS, VOCABULARY = 4, 64
SIZES = {
    64: "hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim input_embedding_size "
    "output_embedding_size lru_width attention_hidden_size embedding_dim out_hidden_size max_seq_len_in_cache",
    96: "intermediate_size ffn_dim n_inner d_inner ffn_hidden_size dff decoder_ffn_dim encoder_ffn_dim dim_ff d_ff "
    "intermediate_size_mlp feed_forward_size dense_intermediate_size prefix_dense_intermediate_size",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank share_expert_dim global_head_dim",
    16: "head_dim v_head_dim qk_nope_head_dim dim_head kv_channels linear_key_head_dim linear_value_head_dim "
    "linear_head_dim index_head_dim state_size mamba_d_state ssm_state_size hidden_size_per_layer_input swa_head_dim",
    8: "qk_rope_head_dim rotary_dim mamba_chunk_size chunk_size laurel_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads num_experts "
    "num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_key_heads linear_num_heads "
    "swa_num_attention_heads zero_expert_num",
    2: "num_key_value_heads num_experts_per_tok moe_topk moe_k top_k_experts swa_num_key_value_heads o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers depth",
    0: "num_kv_shared_layers pad_token_id",
    6: "sliding_window window_size attention_chunk_size attention_window_size index_topk",
    256: "max_position_embeddings n_positions",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "decoder_layers", "encoder_layers", "num_blocks")
# With few heads a sparse indexer's scores tie, and stock transformers then disagrees with itself.
SMALL["index_n_heads"] = 32
SMALL |= dict.fromkeys(DEPTHS, LAYERS) | dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), VOCABULARY)
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "mamba_d_ssm": 128}
# What the general rules get wrong for one type.
HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    "xlm": {"causal": True},
    "zamba": {"attention_hidden_size": 128},
    "zaya": {"num_experts_per_tok": 1},
}
MOST_PARAMETERS = 30e6


def small_values(config):
    declared = {field.name for field in dataclasses.fields(config)}
    values = {}
    for name, default in vars(config).items():
        if name in config.sub_configs and default is not None:
            values[name] = small_values(default) | {"model_type": default.model_type}
        elif name not in declared:
            continue
        elif name in SMALL | MAMBA and (isinstance(default, int | list) or name in ("num_key_value_heads", "head_dim")):
            size = (SMALL | MAMBA)[name]
            values[name] = [size] * LAYERS if isinstance(default, list) else size
        elif name == "unpadded_vocab_size":
            values[name] = VOCABULARY
        elif name.endswith("_token_id") and default is not None:
            values[name] = 1 if name.startswith(("eos", "bos", "decoder")) else VOCABULARY - 1
        elif isinstance(default, list) and len(default) == getattr(config, "num_hidden_layers", None) > LAYERS:
            values[name] = _of_each_kind(default)
    if "kv_lora_rank" in values:  # Latent attention has a key for each query head, and only a part of it rotates.
        values |= {"num_key_value_heads": 4, "head_dim": SMALL["qk_rope_head_dim"], "qk_head_dim": 24}
    values |= {"is_decoder": True, "initializer_range": 0.1, "tie_word_embeddings": False}
    return {name: value for name, value in values.items() if name in declared} | SPECIAL.get(config.model_type, {})


def _of_each_kind(per_layer):
    """A short list of layers that has the same kinds, and ends as the whole one does."""
    kinds = [kind for place, kind in enumerate(per_layer) if kind not in per_layer[:place]]
    return [*(kinds * LAYERS)[: LAYERS - 1], per_layer[-1]]


def tiny_model(model_type):
    """Raises where these rules give no model, or too large a one."""
    config_class = CONFIG_MAPPING[model_type]
    config = config_class(**small_values(config_class()))
    auto_class = class_for(AutoModelForCausalLM, config)
    with torch.device("meta"):
        size = sum(weight.numel() for weight in auto_class.from_config(config).parameters())
    if size > MOST_PARAMETERS:
        raise ValueError(f"it still has {size / 1e6:.0f}M parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():  # What starts at zero would hide a part of the model that we leave out.
        weight.data += 0.02 * torch.randn_like(weight)
    return model
