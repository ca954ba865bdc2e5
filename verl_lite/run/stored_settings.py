"""What a resumed run takes from its checkpoint where the user has not set it: its date, and its defaults."""

import logging
from datetime import date
from pathlib import Path
from typing import Any

from verl_lite.config.changed_defaults import EARLIER_DEFAULTS, present_defaults
from verl_lite.config.keys import is_set, value_of
from verl_lite.config.schema import Config
from verl_lite.config.violations import as_text
from verl_lite.run import names
from verl_lite.run.manifest import MANIFEST, likely_checkpoint, unchecked_state
from verl_lite.run.resuming import reasons_to_start_again
from verl_lite.utils.jsonl import read_rows

log = logging.getLogger("verl_lite")
DATE = "data.template_date"


def with_stored_settings(config: Config, engine_is_given: bool) -> Config:
    """A new run gets today's date. The config's paths and hardware must be settled."""
    new_run = config.with_values({DATE: config.data.template_date or date.today().isoformat()})
    checkpoint = likely_checkpoint(config.trainer)
    if checkpoint is None:
        return new_run
    state = unchecked_state(checkpoint)
    kept = {
        key: default
        for key, default in defaults_of_run(state).items()
        if not is_set(config, key) and default != value_of(config, key)
    }
    resumed = config.with_values(kept | {DATE: config.data.template_date or _date_of_run(checkpoint, state)})
    # The model may still rule out the engine that the hardware has suggested.
    undecided = set() if engine_is_given else {"actor_rollout_ref.rollout.name"}
    if set(reasons_to_start_again(resumed, state)) - undecided:
        return new_run
    if kept:
        present = present_defaults()
        lines = [f"  {key}={as_text(value)} (now {as_text(present[key])})" for key, value in kept.items()]
        log.info("\n".join(["This run keeps the defaults with which it started. Set a key to change it:", *lines]))
    return resumed


def defaults_of_run(state: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint that does not list a key is older than the change of its default."""
    listed = state.get("defaults", {})
    return {key: listed.get(key, earlier) for key, earlier in EARLIER_DEFAULTS.items()}


def _date_of_run(checkpoint: Path, state: dict[str, Any]) -> str:
    stored = state.get("config", {}).get("data", {}).get("template_date")
    if stored:
        return str(stored)
    # 0.1.0 stored none. Its prompts had the day of the launch that saved the checkpoint.
    launched = None
    saved = None
    for event in read_rows(checkpoint.parent / names.EVENTS):
        if event.get("kind") in ("start", "resume"):
            launched = event["time"].partition("T")[0]
        elif event.get("message") == f"Saved {checkpoint.name}":
            saved = launched
    return saved or date.fromtimestamp((checkpoint / MANIFEST).stat().st_mtime).isoformat()
