"""What differs between a checkpoint's run and the one that resumes it."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from verl_lite.config.schema import Config
from verl_lite.config.secrets import masked, shareable
from verl_lite.config.violations import as_text
from verl_lite.run import names
from verl_lite.run.manifest import Manifest

log = logging.getLogger("verl_lite")
# These only say where the checkpoint is.
NOT_COMPARED = ("trainer.resume_mode", "trainer.resume_from_path", "trainer.default_local_dir")


def changed_settings(config: Config, checkpoint: Path, manifest: Manifest) -> dict[str, tuple[Any, Any]]:
    """Each key with its earlier and its present value. A key that the earlier release did not have is left out."""
    earlier, present = _flatten(_saved_config(checkpoint, manifest)), _flatten(shareable(config))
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
