"""Opens pretrained models without reading their weights into memory."""

import copy
import math
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.initialization import no_init_weights

from verl_lite.config.roles import PretrainedConfig
from verl_lite.models.multimodal import class_for, without_towers
from verl_lite.models.overrides import with_overrides
from verl_lite.models.quantized import partial_blocks_allowed
from verl_lite.models.weight_files import file_of, files_by_tensor, fp32_tensors
from verl_lite.models.weights import from_the_layers_on, state_of

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
STORED_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}


def silence_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def load_model_config(source: PretrainedConfig, **values: Any) -> Any:
    """The config of the model as it is trained, which is never quantized."""
    config = AutoConfig.from_pretrained(source.path, trust_remote_code=source.trust_remote_code, **values)
    if source.override_config:
        config = with_overrides(config, source.override_config)
    vars(config).pop("quantization_config", None)
    return config


def quantization_of(source: PretrainedConfig) -> dict[str, Any]:
    """The checkpoint's `quantization_config`, which is empty for a plain checkpoint."""
    stored_config, _ = PreTrainedConfig.get_config_dict(source.path)
    return stored_config.get("quantization_config") or {}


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
    quantization = quantization_of(source)
    if quantization:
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

    unloaded = set(report["missing_keys"])
    unloaded |= {mismatch[0] for mismatch in report["mismatched_keys"]}
    lacking = sorted(name for name in unloaded if not name.startswith(new_weights))
    if lacking:
        raise ValueError(f"{source.path} lacks these weights, or has them in another shape: {lacking[:8]}")
    stored = set(model.state_dict())
    unused = sorted(name for name in report["unexpected_keys"] if name.partition("_scale")[0] in stored)
    if unused:
        raise ValueError(f"transformers does not apply these scales of {source.path}: {unused[:4]}. Use bf16 weights.")

    if model.dtype != torch.float32:
        _restore_fp32_weights(model, source.path)
    for name in unloaded:
        model.get_parameter(name).data *= 0.01  # Or a new value head's noise would drown the first rewards.
    # Computed buffers, such as Gemma's embedding scale, would keep the rounding of the stored precision.
    for name, buffer in empty_model(auto_class, config, source.trust_remote_code).named_buffers():
        if name not in stored:
            model.get_buffer(name).data = buffer
    return model.eval()


def _restore_fp32_weights(model: Any, path: str) -> None:
    """A bf16 checkpoint may keep a few sensitive weights in fp32, such as a hybrid's `A_log`. Loading rounds them."""
    loaded = {from_the_layers_on(name): tensor for name, tensor in state_of(model).items()}
    for name, stored in fp32_tensors(path):
        tensor = loaded.get(from_the_layers_on(name))
        if tensor is not None and torch.equal(tensor, stored.to(tensor.dtype)):
            tensor.data = stored


def empty_policy(source: PretrainedConfig, with_towers: bool = False) -> Any:
    """An empty model with exactly the tensors that the actor sends to a rollout."""
    model = empty_model(AutoModelForCausalLM, load_model_config(source), source.trust_remote_code)
    return model if with_towers else without_towers(model)


def _stored_dtype(path: str) -> torch.dtype:
    """The dtype of the largest tensor in the first file. config.json is often wrong about it."""
    names = files_by_tensor(path).values()
    file = file_of(path, min(names)) if names else None
    if file is None:
        return torch.float32
    with safe_open(file, "pt") as weights:
        tensors = map(weights.get_slice, weights.keys())
        largest = max(tensors, key=lambda tensor: math.prod(tensor.get_shape()))
        return STORED_DTYPES.get(largest.get_dtype(), torch.float32)
