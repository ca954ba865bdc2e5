"""From the actor's sharded checkpoint to a folder that transformers and vLLM load, in one process."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig

from verl_lite.config.roles import ModelConfig, PretrainedConfig
from verl_lite.models import mtp
from verl_lite.models.loading import empty_model, load_model_config, open_model
from verl_lite.models.multimodal import is_multimodal, towers_of
from verl_lite.models.sharded_state import load_weights_alone, weight_names
from verl_lite.models.weight_files import file_of
from verl_lite.models.weights import persistent_buffers

# Inside the actor's folder: the model's config, the tokenizer and any adapter's config.
DESCRIPTION = "huggingface"
# Beside it after supervised fine-tuning: the export, with any adapter merged, from which the next run starts.
WHOLE_MODEL = "model"
ADAPTER_CONFIG = "adapter_config.json"
# Beside the shards, for a model that has any: the tensors that are stored but not trained.
BUFFERS = "buffers.safetensors"
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def export_model(
    actor: Path, out: Path, base: PretrainedConfig, merge_adapter: bool = True, dtype: torch.dtype = torch.float32
) -> None:
    """`base` is read only for what the checkpoint lacks: frozen weights, such as a tower's, and unloaded ones."""
    description = actor / DESCRIPTION
    config = load_model_config(PretrainedConfig(path=str(description), trust_remote_code=base.trust_remote_code))
    model, adapter = _model_to_fill(actor, base, config)
    trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    load_weights_alone(trained, actor)

    exports_adapter_alone = adapter is not None and not merge_adapter
    if adapter is None:
        exported = model
    elif merge_adapter:
        exported = adapter.merge_and_unload()
    else:
        exported = adapter
    _cast(model, dtype)
    extra_weights = {} if exports_adapter_alone else _mtp_weights(base, config, dtype)
    copied_files = _files_to_copy(description)

    # transformers refuses to save some generation configs that it loads, so the checkpoint's file is copied as it is.
    model.generation_config = GenerationConfig()
    exported.save_pretrained(out)
    if extra_weights:
        mtp.add_to_export(extra_weights, out)
    for file in out.glob("*.safetensors"):  # safetensors leaves them to their owner alone, whatever the umask is.
        shutil.copymode(next(out.glob("*config.json")), file)
    for name, content in copied_files.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(content)


def copy_processor(source: ModelConfig, description: Path) -> None:
    """Without these files, neither transformers nor vLLM could give the exported model an image."""
    # The processor's own template would take the place of one that the user gave.
    for name in PROCESSOR_FILES if source.custom_chat_template else (*PROCESSOR_FILES, "chat_template.json"):
        file = file_of(source.path, name)
        if file:
            shutil.copyfile(file, description / name)


def _model_to_fill(actor: Path, base: PretrainedConfig, config: Any) -> tuple[Any, Any]:
    """A model that lacks only the trained weights, which require gradients. With LoRA, also peft's wrapper of it."""
    description = actor / DESCRIPTION
    if (description / ADAPTER_CONFIG).exists():
        from peft import PeftConfig, get_peft_model

        model = _open_base(base, config, "frozen weights")
        adapter_config = PeftConfig.from_pretrained(str(description))
        adapter_config.inference_mode = False
        return model, get_peft_model(model, adapter_config)

    if is_multimodal(config):
        model = _open_base(base, config, "towers")
        stored = weight_names(actor)
        for tower in towers_of(model):
            for name, weight in model.get_submodule(tower).named_parameters(tower):
                weight.requires_grad_(name in stored)
        return model, None

    model = empty_model(AutoModelForCausalLM, config, base.trust_remote_code)
    if (actor / BUFFERS).exists():
        model.load_state_dict(load_file(actor / BUFFERS), strict=False)
    elif persistent_buffers(model):
        model.load_state_dict(persistent_buffers(_open_base(base, config, "buffers")), strict=False)
    return model, None


def _files_to_copy(description: Path) -> dict[str, bytes]:
    """The content of each file that `save_pretrained` does not write anew, such as the tokenizer's."""
    contents = {}
    for file in description.rglob("*"):  # Named chat templates have a folder of their own.
        is_written_anew = file.name in ("config.json", ADAPTER_CONFIG) or "safetensors" in file.name
        if file.is_file() and not is_written_anew:
            contents[str(file.relative_to(description))] = file.read_bytes()
    return contents


def _open_base(base: PretrainedConfig, config: Any, lacking: str) -> Any:
    try:
        return open_model(AutoModelForCausalLM, base, config, in_fp32=True)
    except (OSError, ValueError) as error:
        raise _base_is_missing(base, lacking, error) from error


def _mtp_weights(base: PretrainedConfig, config: Any, dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """A model that declares none may be exported without its base."""
    try:
        return mtp.mtp_weights(base, config, dtype)
    except (OSError, ValueError) as error:
        if mtp.declares_mtp(config):
            raise _base_is_missing(base, "multi-token-prediction weights", error) from error
        return {}


def _base_is_missing(base: PretrainedConfig, lacking: str, error: Exception) -> ValueError:
    reason = str(error).strip().splitlines()[0]
    return ValueError(f"its {lacking} are in the base model {base.path}. Give its place with --base-model. ({reason})")


def _cast(model: Any, dtype: torch.dtype) -> None:
    """Buffers keep their precision, and so do the weights that the model's class wants in fp32."""
    kept = model._keep_in_fp32_modules_strict or ()
    for name, weight in model.named_parameters():
        if not any(re.search(pattern, name) for pattern in kept):
            weight.data = weight.data.to(dtype)
