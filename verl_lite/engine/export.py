"""From the actor's sharded checkpoint to a folder that transformers and vLLM load, in one process."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.utils import cached_file

from verl_lite.config.roles import PretrainedConfig
from verl_lite.engine.loading import empty_model, load_model_config, open_model
from verl_lite.engine.multimodal import is_multimodal, towers_of
from verl_lite.engine.state import load_weights_alone
from verl_lite.engine.weights import persistent_buffers

# Inside the actor's folder: the model's config, the tokenizer and any adapter's config.
DESCRIPTION = "huggingface"
ADAPTER_CONFIG = "adapter_config.json"
# Beside the shards, for a model that has any: the tensors that are stored but not trained.
BUFFERS = "buffers.safetensors"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def export_model(
    actor: Path, out: Path, base: PretrainedConfig, merge_adapter: bool = True, dtype: torch.dtype = torch.float32
) -> None:
    """`base` is read only for what the checkpoint lacks: LoRA's frozen weights, towers, or older ones' buffers."""
    description = actor / DESCRIPTION
    config = load_model_config(PretrainedConfig(path=str(description), trust_remote_code=base.trust_remote_code))
    left_out = {"config.json", ADAPTER_CONFIG}
    if (description / ADAPTER_CONFIG).exists():
        from peft import PeftConfig, get_peft_model

        model = _open_base(base, config, "frozen weights")
        adapter = PeftConfig.from_pretrained(str(description))
        adapter.inference_mode = False
        exported = get_peft_model(model, adapter)
    elif is_multimodal(config):
        exported = model = _open_base(base, config, "towers")
        for tower in towers_of(model):
            model.get_submodule(tower).requires_grad_(False)
    else:
        exported = model = empty_model(AutoModelForCausalLM, config, base.trust_remote_code)
        if (actor / BUFFERS).exists():
            model.load_state_dict(load_file(actor / BUFFERS), strict=False)
        elif persistent_buffers(model):
            model.load_state_dict(persistent_buffers(_open_base(base, config, "buffers")), strict=False)
    load_weights_alone({name: weight for name, weight in model.named_parameters() if weight.requires_grad}, actor)
    if exported is not model and merge_adapter:
        exported = exported.merge_and_unload()
    _cast(model, dtype)
    model.generation_config = GenerationConfig.from_pretrained(description)
    files = [file for file in description.iterdir() if file.name not in left_out and "safetensors" not in file.name]
    exported.save_pretrained(out)
    for file in out.glob("*.safetensors"):  # safetensors leaves them to their owner alone, whatever the umask is.
        shutil.copymode(next(out.glob("*config.json")), file)
    if out.resolve() != description.resolve():
        for file in files:
            shutil.copyfile(file, out / file.name)


def copy_processor(source: PretrainedConfig, description: Path) -> None:
    """Without these files, neither transformers nor vLLM could give the exported model an image."""
    for name in PROCESSOR_FILES:
        if file := cached_file(source.path, name, _raise_exceptions_for_missing_entries=False):
            shutil.copyfile(file, description / name)


def _open_base(base: PretrainedConfig, config: Any, lacking: str) -> Any:
    try:
        return open_model(AutoModelForCausalLM, base, config, in_fp32=True)
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"its {lacking} are in the base model {base.path}. Give its place with --base-model. ({reason})"
        ) from error


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Buffers keep their precision, and so do the weights that the model's class wants in fp32."""
    kept = model._keep_in_fp32_modules_strict or ()
    for name, weight in model.named_parameters():
        if not any(re.search(pattern, name) for pattern in kept):
            weight.data = weight.data.to(dtype)
