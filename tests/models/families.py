"""Tiny random models of the families that people train, saved under the classes that their checkpoints name."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.tiny import SHAPE, save_tokenizer

COMMON = {"initializer_range": 0.1, "vocab_size": 12}  # Some families' tokenizers add a token of their own.
SLIDING = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 64}
ROUTED = EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 48, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 32},
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]},
}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_d_state": 16, "mamba_chunk_size": 8, "attn_layer_indices": [1]}
CHUNKED = {"attention_chunk_size": 4, "no_rope_layers": [1, 0], "floor_scale": 3, "attn_scale": 0.5}
SIGLIP = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 64, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 128}
UNTIED = {"tie_word_embeddings": False}  # Or a random Gemma repeats its last token for ever.
# Each has its model type, and its language model's settings.
FAMILIES = {
    "Llama": ("llama", {}),
    "Llama 4": ("llama4_text", CHUNKED | {"num_local_experts": 4, "intermediate_size_mlp": 128}),
    "Qwen2": ("qwen2", {}),
    "Qwen3": ("qwen3", {"tie_word_embeddings": True}),
    "Qwen3-MoE": ("qwen3_moe", EXPERTS | {"num_experts": 4}),
    "Qwen3.5": ("qwen3_5_text", DELTA_NET),
    "Qwen3.5 with vision": ("qwen3_5", DELTA_NET),
    "Qwen3.5-MoE with vision": (
        "qwen3_5_moe",
        DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 64},
    ),
    "Gemma 3": ("gemma3_text", SLIDING | UNTIED),
    "Gemma 3 with vision": ("gemma3", SLIDING),
    "Mistral": ("mistral", {"sliding_window": 4}),
    "Mixtral": ("mixtral", {"num_local_experts": 4}),
    "Phi-3 and Phi-4": ("phi3", {"original_max_position_embeddings": 256}),
    "OLMo 3": ("olmo3", SLIDING),
    "SmolLM3": ("smollm3", {"no_rope_layers": [1, 0]}),
    "Granite": ("granite", {"logits_scaling": 3.0}),
    "gpt-oss": ("gpt_oss", SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64}),
    "DeepSeek-V3": ("deepseek_v3", ROUTED | LATENT | {"num_key_value_heads": 4, "head_dim": 16}),
    "GLM-4 MoE": ("glm4_moe", ROUTED),
    "Bamba, a Mamba hybrid": ("bamba", MAMBA),
    "LFM2": ("lfm2", {"layer_types": ["conv", "full_attention"]}),
}
VISION = {
    "gemma3": {"vision_config": SIGLIP | {"image_size": 28, "patch_size": 14}, "mm_tokens_per_image": 4},
    "qwen3_5": {"vision_config": QWEN_VISION},
    "qwen3_5_moe": {"vision_config": QWEN_VISION},
}


def save_family(folder, name, **changes):
    model_type, settings = FAMILIES[name]
    settings, auto_class = SHAPE | COMMON | settings | changes, transformers.AutoModelForCausalLM
    if model_type in VISION:
        settings, auto_class = {"text_config": settings} | VISION[model_type], transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    model = auto_class.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for weight_name, weight in model.state_dict().items():
        if weight_name.endswith(("sinks", "e_score_correction_bias")):  # They start too small to matter.
            weight.normal_(std=2 if weight_name.endswith("sinks") else 0.2)
    model.save_pretrained(folder)
    if model_type in VISION:
        (folder / "preprocessor_config.json").write_text('{"do_resize": true}')
    return save_tokenizer(folder)


def quantize(folder, plain_folder, method):
    """Rewrites the checkpoint in that format, and gives `plain_folder` the exact values that it then stands for."""
    stored, exact = {}, {}
    for name, weight in load_file(folder / "model.safetensors").items():
        parts, exact[name] = {"": weight}, weight
        if method == "fp8" and weight.ndim == 2 and "proj" in name:
            parts, exact[name] = _in_fp8(weight)
        elif method == "mxfp4" and weight.ndim == 3:
            parts, exact[name] = _in_mxfp4(weight)
        stored |= {name + suffix: part.contiguous() for suffix, part in parts.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    save_file(
        {name: one.contiguous() for name, one in exact.items()}, plain_folder / "model.safetensors", {"format": "pt"}
    )
    blocks = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32]} if method == "fp8" else {}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": {"quant_method": method} | blocks}))


def _in_fp8(weight):
    """A weight of 48 rows has a whole block and half of one, as DeepSeek-V3's of 576 has at 128."""
    scales = 0.002 + 0.01 * torch.rand(-(-weight.shape[0] // 32), -(-weight.shape[1] // 32))
    spread = scales.repeat_interleave(32, 0).repeat_interleave(32, 1)[: weight.shape[0], : weight.shape[1]]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"": codes, "_scale_inv": scales}, codes.float() * spread


def _in_mxfp4(weight):
    """Random codes, two in a byte with the low one first, and a power of two for each 32 inputs."""
    experts, inputs, outputs = weight.shape
    codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)
    scales = torch.randint(121, 124, codes.shape[:3], dtype=torch.uint8)
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values = torch.cat([magnitudes, -magnitudes])[codes.long()] * (scales.float() - 127).exp2()[..., None]
    return {"_blocks": codes[..., ::2] | codes[..., 1::2] << 4, "_scales": scales}, values.flatten(2).mT
