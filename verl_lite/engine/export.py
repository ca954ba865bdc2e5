"""From the actor's sharded checkpoint to a folder that transformers and vLLM load, in one process."""

import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers import AutoModelForCausalLM, GenerationConfig

from verl_lite.config.roles import PretrainedConfig
from verl_lite.engine.loading import empty_model, load_model_config, open_model
from verl_lite.engine.state import load_weights_alone
from verl_lite.engine.weights import persistent_buffers

# Inside the actor's folder: the model's config, the tokenizer and any adapter's config.
DESCRIPTION = "huggingface"
ADAPTER_CONFIG = "adapter_config.json"
# Beside the shards, for a model that has any: the tensors that are stored but not trained.
BUFFERS = "buffers.safetensors"


def export_model(actor: Path, out: Path, base: PretrainedConfig, merge_adapter: bool = True) -> None:
    """`base` is read only for what the checkpoint lacks: all but the adapter for LoRA, or else older ones' buffers."""
    description = actor / DESCRIPTION
    config = load_model_config(PretrainedConfig(path=str(description), trust_remote_code=base.trust_remote_code))
    left_out = {"config.json", ADAPTER_CONFIG}
    if (description / ADAPTER_CONFIG).exists():
        from peft import PeftConfig, get_peft_model

        model = AutoModelForCausalLM.from_pretrained(
            base.path, config=config, dtype=torch.float32, trust_remote_code=base.trust_remote_code
        )
        adapter = PeftConfig.from_pretrained(str(description))
        adapter.inference_mode = False
        exported = get_peft_model(model, adapter)
    else:
        exported = model = empty_model(AutoModelForCausalLM, config, base.trust_remote_code)
        if persistent_buffers(model):
            model.load_state_dict(_stored_buffers(actor, base, config), strict=False)
    load_weights_alone({name: weight for name, weight in model.named_parameters() if weight.requires_grad}, actor)
    if exported is not model and merge_adapter:
        exported = exported.merge_and_unload()
    model.generation_config = GenerationConfig.from_pretrained(description)
    files = [file for file in description.iterdir() if file.name not in left_out and "safetensors" not in file.name]
    exported.save_pretrained(out)
    for file in out.glob("*.safetensors"):  # safetensors leaves them to their owner alone, whatever the umask is.
        shutil.copymode(next(out.glob("*config.json")), file)
    if out.resolve() != description.resolve():
        for file in files:
            shutil.copyfile(file, out / file.name)


def _stored_buffers(actor: Path, base: PretrainedConfig, config: Any) -> dict[str, Tensor]:
    if (actor / BUFFERS).exists():
        return load_file(actor / BUFFERS)
    try:
        return persistent_buffers(open_model(AutoModelForCausalLM, base, config))
    except (OSError, ValueError) as error:
        raise ValueError(f"its buffers are in the base model {base.path}. Give its place with --base-model.") from error
