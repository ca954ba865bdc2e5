"""Opens pretrained models without reading their weights into memory."""

import json
import math
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig
from transformers.initialization import no_init_weights
from transformers.utils import cached_file

from verl_lite.config.roles import PretrainedConfig

STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_model_config(source: PretrainedConfig, **values: Any) -> Any:
    config = AutoConfig.from_pretrained(source.path, trust_remote_code=source.trust_remote_code, **values)
    if source.override_config:
        # Built again, so that values derived from the overridden ones follow them.
        config = type(config).from_dict(config.to_dict() | source.override_config)
    return config


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def kv_heads(config: Any) -> int:
    return getattr(config, "num_key_value_heads", None) or config.num_attention_heads


def empty_model(auto_class: Any, config: Any, trust_remote_code: bool) -> Any:
    """Real fp32 buffers, and parameters that take no memory because nothing has touched them."""
    with no_init_weights():
        model = auto_class.from_config(config, dtype=torch.float32, trust_remote_code=trust_remote_code)
    model.tie_weights()
    return model.eval()


def open_model(auto_class: Any, source: PretrainedConfig, config: Any, new_weights: tuple[str, ...] = ()) -> Any:
    """In the precision it is stored in, the weights are a map of the file, which all ranks on a node share."""
    model, report = auto_class.from_pretrained(
        source.path,
        config=config,
        dtype=_stored_dtype(source.path),
        trust_remote_code=source.trust_remote_code,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    unloaded = {*report["missing_keys"], *(mismatch[0] for mismatch in report["mismatched_keys"])}
    if lacking := sorted(name for name in unloaded if not name.startswith(new_weights)):
        raise ValueError(f"{source.path} lacks these weights, or has them in another shape: {lacking[:8]}")
    for name in unloaded:
        model.get_parameter(name).data *= 0.01  # Or a new value head's noise would drown the first rewards.
    # Computed buffers, such as Gemma's embedding scale, would keep the rounding of the stored precision.
    stored = set(model.state_dict())
    for name, buffer in empty_model(auto_class, config, source.trust_remote_code).named_buffers():
        if name not in stored:
            model.get_buffer(name).data = buffer
    return model.eval()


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
