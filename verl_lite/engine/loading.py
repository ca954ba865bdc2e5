"""Opens pretrained models without reading their weights into memory."""

import copy
import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights
from transformers.utils import cached_file

from verl_lite.config.roles import PretrainedConfig
from verl_lite.engine.multimodal import class_for, without_towers
from verl_lite.engine.quantized import partial_blocks_allowed

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_model_config(source: PretrainedConfig, **values: Any) -> Any:
    """It describes the model as it is trained, which is never quantized."""
    config = AutoConfig.from_pretrained(source.path, trust_remote_code=source.trust_remote_code, **values)
    if source.override_config:
        # Built again, so that values derived from the overridden ones follow them.
        stored = config.to_dict()
        parts = {name: stored[name] | one for name, one in source.override_config.items() if name in config.sub_configs}
        config = type(config).from_dict(stored | source.override_config | parts)
    vars(config).pop("quantization_config", None)
    return config


def quantization_of(source: PretrainedConfig) -> dict[str, Any]:
    """It is empty for a plain checkpoint."""
    return PreTrainedConfig.get_config_dict(source.path)[0].get("quantization_config") or {}


def empty_model(auto_class: Any, config: Any, trust_remote_code: bool) -> Any:
    """Real fp32 buffers, and parameters that take no memory because nothing has touched them."""
    with no_init_weights():
        model = class_for(auto_class, config).from_config(
            config, dtype=torch.float32, trust_remote_code=trust_remote_code
        )
    model.tie_weights()
    return model.eval()


def open_model(
    auto_class: Any, source: PretrainedConfig, config: Any, new_weights: tuple[str, ...] = (), in_fp32: bool = False
) -> Any:
    """In the precision it is stored in, the weights are a map of the file, which all ranks on a node share."""
    as_stored = copy.deepcopy(config)
    if quantization := quantization_of(source):
        as_stored.quantization_config = quantization | {"dequantize": True}
    with partial_blocks_allowed(quantization):
        model, report = class_for(auto_class, config).from_pretrained(
            source.path,
            config=as_stored,
            dtype=torch.float32 if in_fp32 or quantization else _stored_dtype(source.path),
            trust_remote_code=source.trust_remote_code,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    unloaded = {*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])}
    if lacking := sorted(name for name in unloaded if not name.startswith(new_weights)):
        raise ValueError(f"{source.path} lacks these weights, or has them in another shape: {lacking[:8]}")
    stored = set(model.state_dict())
    if unused := sorted(name for name in report["unexpected_keys"] if name.partition("_scale")[0] in stored):
        raise ValueError(f"transformers does not apply these scales of {source.path}: {unused[:4]}. Use bf16 weights.")
    for name in unloaded:
        model.get_parameter(name).data *= 0.01  # Or a new value head's noise would drown the first rewards.
    # Computed buffers, such as Gemma's embedding scale, would keep the rounding of the stored precision.
    for name, buffer in empty_model(auto_class, config, source.trust_remote_code).named_buffers():
        if name not in stored:
            model.get_buffer(name).data = buffer
    return model.eval()


def empty_language_model(source: PretrainedConfig) -> Any:
    """It has the state that the actor sends to a rollout."""
    return without_towers(empty_model(AutoModelForCausalLM, load_model_config(source), source.trust_remote_code))


def _stored_dtype(path: str) -> torch.dtype:
    """That of the largest tensor in the first file. config.json is often wrong about it."""
    index = cached_file(path, "model.safetensors.index.json", _raise_exceptions_for_missing_entries=False)
    name = min(json.loads(Path(index).read_text())["weight_map"].values()) if index else "model.safetensors"
    file = cached_file(path, name, _raise_exceptions_for_missing_entries=False)
    if file is None:
        return torch.float32
    with safe_open(file, "pt") as weights:
        largest = max(map(weights.get_slice, weights.keys()), key=lambda tensor: math.prod(tensor.get_shape()))
        return STORED_DTYPES.get(largest.get_dtype(), torch.float32)
