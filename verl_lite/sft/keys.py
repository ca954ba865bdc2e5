"""Reads the keys of verl's SFT trainer, and of its earlier FSDP SFT trainer, as keys of the one schema."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from verl_lite.config.keys import lineage, map_strings
from verl_lite.config.loading import config_of
from verl_lite.config.roles import ACTOR
from verl_lite.config.schema import Config
from verl_lite.config.sft import SftConfig
from verl_lite.config.sources import Setting, find_file, read_settings
from verl_lite.config.verl_keys import MODEL
from verl_lite.config.verl_names import REFERENCE
from verl_lite.config.violations import Violation

PRESET = "sft_trainer_engine"
EACH_EPOCH = "after_each_epoch"
FSDP = f"{ACTOR}.fsdp_config"
# The longest match wins, and covers all keys under it.
RENAMED = {
    "model": MODEL,
    "optim": f"{ACTOR}.optim",
    "engine": FSDP,
    "checkpoint": f"{ACTOR}.checkpoint",
    "profiler": f"{ACTOR}.profiler",
    **{f"data.{name}": f"sft.{name}" for name in SftConfig.model_fields},
    "data.micro_batch_size": f"{ACTOR}.ppo_micro_batch_size",
    "data.micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    "data.max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
    "data.use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    "data.multi_turn": "actor_rollout_ref.rollout.multi_turn",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    # These are the earlier trainer's.
    "model.partial_pretrain": f"{MODEL}.path",
    "model.strategy": f"{ACTOR}.strategy",
    "model.fsdp_config": FSDP,
    "model.fsdp_config.cpu_offload": f"{FSDP}.offload_policy",
    "model.fsdp_config.offload_params": f"{FSDP}.param_offload",
    "optim.warmup_steps_ratio": f"{ACTOR}.optim.lr_warmup_steps_ratio",
    "optim.lr_scheduler": f"{ACTOR}.optim.lr_scheduler_type",
    "data.multiturn": "sft",
    "data.chat_template": f"{MODEL}.custom_chat_template",
    "ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
    "use_remove_padding": f"{MODEL}.use_remove_padding",
    "trainer.checkpoint": f"{ACTOR}.checkpoint",
}
# Sequences are never padded, rows are read up front, and a row's columns show whether it is a conversation.
WITHOUT_EFFECT = {
    *("data.pad_mode", "data.balance_dp_token", "data.num_workers", "data.ignore_input_ids_mismatch"),
    *("data.multiturn.enable", "trainer.profile_interval"),
}
# verl chooses these with Hydra's groups.
GROUPS = {"engine": "fsdp", "optim": "fsdp", "model": "hf_model"}


def load_sft_config(
    overrides: Sequence[str] = (), config_name: str = PRESET, config_path: str | Path | None = None
) -> Config:
    """A file of the user's own starts from the preset's defaults too."""
    file = find_file(config_name, config_path)
    given, violations = read_settings(overrides, file)
    settings = read_settings([], find_file(PRESET, None))[0]
    last_given = {setting.name: setting for setting in given}
    for setting in given:
        if setting.value == EACH_EPOCH and setting is not last_given[setting.name]:
            continue  # It becomes a key of its own, which a later number would not override.
        if setting.name in GROUPS and isinstance(setting.value, str):
            if setting.value != GROUPS[setting.name]:
                violations.append(Violation(setting.name, f"{setting.value} is not supported. Use FSDP's keys."))
        elif setting.name not in WITHOUT_EFFECT:
            settings.append(_in_our_names(setting))
    return config_of(settings, violations, file)


def _in_our_names(setting: Setting) -> Setting:
    def rename_references(text: str) -> str:
        return REFERENCE.sub(lambda found: found[0] if found[2] else found[1] + _our_name(found[3]), text)

    name = _our_name(setting.name)
    value = map_strings(setting.value, rename_references)
    if name == "sft.enable_thinking_default" and value == "none":
        value = None
    if name in ("trainer.save_freq", "trainer.test_freq") and value == EACH_EPOCH:
        return replace(setting, name=name.replace("trainer.", "sft.").replace("_freq", "_each_epoch"), value=True)
    return replace(setting, name=name, value=value)


def _our_name(key: str) -> str:
    old = next((prefix for prefix in lineage(key) if prefix in RENAMED), None)
    return RENAMED[old] + key.removeprefix(old) if old else key
