"""The first release kept no ledger, so what its run wrote is told from names and content."""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from verl_lite.run import names
from verl_lite.run.files import checkpoints_in, dumps_in, first_record
from verl_lite.run.manifest import MANIFEST
from verl_lite.utils.jsonl import Row, read_rows

DUMP_FIELDS = {"uid", "step", "prompt_ids", "response_ids"}


def files_of_unrecorded_run(folder: Path) -> dict[Path, bool]:
    """The run's files, each with whether it grows. A run owns them only if it resumes from one of the checkpoints."""
    lines = {row.get("step"): row for row in read_rows(folder / names.METRICS)}
    saved = [path for step, path in checkpoints_in(folder).items() if _was_saved_here(path, step, lines)]
    dumps = [path for place in _dump_folders(folder) for path in dumps_in(place).values()]
    whole = [folder / name for name in (names.CONFIG, names.WORKERS, names.LATEST, names.BEST)]
    growing = [folder / name for name in (names.METRICS, names.SAMPLES, *names.LOGGER_FILES.values())]
    own_dumps = [path for path in dumps if first_record(path).keys() >= DUMP_FIELDS]
    found = dict.fromkeys([*saved, *whole, *own_dumps], False) | dict.fromkeys(growing, True)
    return {path: grows for path, grows in found.items() if path.exists()}


def _was_saved_here(checkpoint: Path, step: int, lines: dict[Any, Row]) -> bool:
    """A checkpoint that was copied in has another step time than this folder's line. A kill may cost the last line."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        if checkpoint.is_symlink() or "run" in manifest["state"]:
            return False
        if step in lines:
            return bool(manifest["metrics"]["timing_s/step"] == lines[step]["timing_s/step"])
        return step - 1 in lines and (checkpoint.parent / names.LATEST).read_text().strip() == str(step)
    return False


def _dump_folders(folder: Path) -> list[Path]:
    """In a copy, a folder that lay outside the original stays the original's."""
    with suppress(OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        trainer = yaml.safe_load((folder / names.CONFIG).read_bytes())["trainer"]
        original = Path(trainer["default_local_dir"])
        is_copy = original.exists() and not os.path.samefile(original, folder)
        places = [Path(trainer[key]) for key in names.DUMP_KEYS if trainer[key]]
        inside = [folder / place.relative_to(original) for place in places if place.is_relative_to(original)]
        return inside + [place for place in places if not (is_copy or place.is_relative_to(original))]
    return []
