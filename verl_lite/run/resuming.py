"""What differs between a checkpoint's run and the one that resumes it."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from verl_lite.config.relaunch import DUMP_FOLDERS
from verl_lite.config.schema import Config
from verl_lite.config.secrets import masked, shareable
from verl_lite.config.violations import as_text
from verl_lite.reward.function import FROM_PYTHON
from verl_lite.run import names
from verl_lite.run.contents import content_checksums
from verl_lite.run.manifest import Manifest

log = logging.getLogger("verl_lite")
# These only say where the checkpoint is.
NOT_COMPARED = ("trainer.resume_mode", "trainer.resume_from_path", "trainer.default_local_dir")
LENGTH = {"trainer.total_training_steps", "trainer.total_epochs"}
# A finished run may go on from its checkpoint after these have changed. Any other change would mix two experiments.
LENGTH_AND_BOOKKEEPING = LENGTH | {
    f"trainer.{name}"
    for name in (
        *("save_freq", "save_last", "test_freq", "max_actor_ckpt_to_keep"),
        *("max_restarts", "logger", "log_val_generations", "project_name"),
    )
}
LENGTH_AND_BOOKKEEPING |= {"sft.save_each_epoch", "sft.test_each_epoch"}


def changed_settings(config: Config, checkpoint: Path, manifest: Manifest) -> dict[str, tuple[Any, Any]]:
    """Each key with its earlier and its present value. A key that the earlier release did not have is left out."""
    return _changes(config, _saved_config(checkpoint, manifest), manifest.state)


def is_only_a_result(config: Config, state: dict[str, Any]) -> bool:
    """Whether a checkpoint is the end of a run that asked for none, and this launch has not asked for it either."""
    if config.trainer.resume_mode != "auto" or not state.get("is_last") or state["validation_pending"]:
        return False
    earlier = state["config"]["trainer"]
    saved_each_epoch = state["config"].get("sft", {}).get("save_each_epoch")
    return earlier["save_freq"] <= 0 and not (saved_each_epoch or earlier["best_checkpoint_metric"])


def reasons_to_start_again(config: Config, state: dict[str, Any]) -> list[str]:
    """The changes that make this launch another experiment than the one that left only its result in the folder."""
    if config.trainer.val_only or not is_only_a_result(config, state):
        return []
    changed = _changes(config, state["config"], state)
    harmless = {*LENGTH_AND_BOOKKEEPING, *DUMP_FOLDERS, "trainer.experiment_name", *state.get("chosen", ())}
    reasons = [key for key in changed if key not in harmless]
    # A function from Python has no file that would show an edit.
    if config.reward.custom_reward_function.path == FROM_PYTHON and LENGTH.isdisjoint(changed):
        reasons.append("perhaps reward_fn")
    return reasons


def _changes(config: Config, saved_config: dict[str, Any], state: dict[str, Any]) -> dict[str, tuple[Any, Any]]:
    earlier = _flatten(saved_config) | state.get("contents", {})
    present = _flatten(shareable(config)) | content_checksums(config)
    if config.data.use_images is None:  # The rows decide it, and they may not have been read yet.
        del present["data.use_images"]
    keys = [key for key in present if key in earlier and key not in NOT_COMPARED]
    return {key: (earlier[key], present[key]) for key in keys if earlier[key] != present[key]}


def report_changes(changes: dict[str, tuple[Any, Any]]) -> str:
    lines = [f"  {key}: {as_text(earlier)} -> {as_text(present)}" for key, (earlier, present) in changes.items()]
    return "\n".join(["These settings differ from the checkpoint's:", *lines])


def _saved_config(checkpoint: Path, manifest: Manifest) -> dict[str, Any]:
    """The first release's checkpoints hold no config, but their run folder does."""
    if "config" in manifest.state:
        return manifest.state["config"]
    with suppress(OSError, ValueError, TypeError, yaml.YAMLError):
        return masked(dict(yaml.safe_load((checkpoint.parent / names.CONFIG).read_bytes())))
    return {}


def _flatten(tree: dict[str, Any], section: Any = Config, prefix: str = "") -> dict[str, Any]:
    """A dict with keys of the user's own, such as `reward_kwargs`, stays one value."""
    flat: dict[str, Any] = {}
    for name, value in tree.items():
        inner = getattr(section.model_fields.get(name), "annotation", None)
        if hasattr(inner, "model_fields") and isinstance(value, dict):
            flat |= _flatten(value, inner, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat
