"""Carries a checkpoint's multi-token-prediction weights, which transformers does not load, over to an export."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from verl_lite.config.roles import PretrainedConfig
from verl_lite.models.loading import load_model_config, quantization_of
from verl_lite.models.weight_files import INDEX, WHOLE, file_of, files_by_tensor

MTP = re.compile("mtp|nextn")
LAYER = re.compile(r"^model\.(?:language_model\.)?layers\.(\d+)\.")
FILE = "model-mtp.safetensors"
SCALES = "_scale_inv"


def declares_mtp(config: Any) -> bool:
    values = vars(config) | vars(config.get_text_config())
    return any(MTP.search(name) and "layers" in name and value for name, value in values.items())


def mtp_weights(base: PretrainedConfig, config: Any, dtype: torch.dtype) -> dict[str, Tensor]:
    """MTP weights have names of their own, or lie in layers after the model's last. FP8 ones are dequantized."""
    layers = load_model_config(base).get_text_config().num_hidden_layers
    removed_layers = layers - config.get_text_config().num_hidden_layers  # An override may have cut the model.
    weights = {}
    for name, file in files_by_tensor(base.path).items():
        layer = LAYER.match(name)
        if layer and int(layer[1]) >= layers:
            new_name = name.replace(f".{layer[1]}.", f".{int(layer[1]) - removed_layers}.", 1)
        elif MTP.search(name):
            new_name = name
        else:
            continue
        with safe_open(file_of(base.path, file), "pt") as stored:
            weights[new_name] = stored.get_tensor(name)
    scale_names = [name for name in weights if name.endswith(SCALES)]
    for scale_name in scale_names:
        name = scale_name.removesuffix(SCALES)
        scales = weights.pop(scale_name)
        block = quantization_of(base)["weight_block_size"]
        weights[name] = _dequantized(weights[name], scales, block).to(dtype)
    return weights


def add_to_export(weights: dict[str, Tensor], out: Path) -> None:
    """A loader that finds a whole file looks no further, so that file becomes a shard."""
    files = files_by_tensor(str(out))
    weights = {name: weight for name, weight in weights.items() if name not in files}
    if not weights:
        return
    if (out / WHOLE).exists():
        (out / WHOLE).rename(out / "model-trained.safetensors")
        files = dict.fromkeys(files, "model-trained.safetensors")
    save_file(weights, out / FILE, {"format": "pt"})
    files |= dict.fromkeys(weights, FILE)
    size = sum((out / file).stat().st_size for file in set(files.values()))
    (out / INDEX).write_text(json.dumps({"metadata": {"total_size": size}, "weight_map": files}, indent=2))


def _dequantized(weight: Tensor, scales: Tensor, block: list[int]) -> Tensor:
    spread = scales.float().repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
    return weight.float() * spread[..., : weight.shape[-2], : weight.shape[-1]]
