"""A run's config.yaml names the folder in which it was written. In a copied or moved folder, that is the wrong one."""

import os
import zlib
from contextlib import suppress
from functools import partial
from glob import glob
from pathlib import Path
from typing import Any

import yaml

from verl_lite.config.keys import map_strings

RUN_FOLDER = "trainer.default_local_dir"
DUMP_FOLDERS = ("trainer.rollout_data_dir", "trainer.validation_data_dir", "global_profiler.save_path")
SIGNS_OF_A_RUN = ("events.jsonl", "metrics.jsonl", "workers.json", "global_step_*")
HEADER = "# This checksum tells whether trainer.default_local_dir has been edited: "


def header_for(run_folder: str) -> str:
    return f"{HEADER}{zlib.crc32(os.fsencode(run_folder)):08x}\n"


def run_around(file: Path, named_folder: Any) -> Path | None:
    """The run folder in which `file` lies, provided that `named_folder` is still what that run saved."""
    folder = Path(os.path.abspath(file.parent))
    if not any(any(folder.glob(pattern)) for pattern in SIGNS_OF_A_RUN):
        return None
    with suppress(OSError, ValueError, yaml.YAMLError, LookupError, TypeError):
        text = (folder / "config.yaml").read_text(encoding="utf-8")
        saved = yaml.safe_load(text)
        # The first release wrote no header, but every section, which a file written by hand does not have.
        is_unedited = text.startswith(header_for(named_folder)) if text.startswith(HEADER) else "watchdog" in saved
        if is_unedited and saved["trainer"]["default_local_dir"] == named_folder:
            # What was set aside with its checkpoints is a run folder itself.
            is_part = folder.parent.name in ("superseded", "evaluations") and not any(folder.glob("global_step_*"))
            return folder.parents[1] if is_part else folder
    return None


def moved_paths(saved: dict[str, Any], old: str, new: str) -> dict[str, Any]:
    """The saved values that lay inside the run folder `old`, as paths in `new`. An input moves only if it is there."""

    def move(path: str, is_output: bool) -> str:
        if not os.path.isabs(path):
            return path
        for resolve in (os.path.abspath, os.path.realpath):
            inner = Path(resolve(path))
            if inner.is_relative_to(resolve(old)):
                moved = str(new / inner.relative_to(resolve(old)))
                return moved if is_output or os.path.exists(moved) or glob(moved) else path
        return path

    moved = {key: map_strings(value, partial(move, is_output=key in DUMP_FOLDERS)) for key, value in saved.items()}
    return {key: value for key, value in moved.items() if value != saved[key]}
