"""A checkpoint's manifest: its format, what it belongs to, the driver's state, and a checksum of every file."""

import hashlib
import json
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from verl_lite.config.schema import TrainerConfig
from verl_lite.errors import CheckpointError
from verl_lite.run.files import checkpoints_in, flush_to_disk, write_whole
from verl_lite.utils.checksums import checksum_of

log = logging.getLogger("verl_lite")
FORMAT_VERSION = 2
MANIFEST = "manifest.json"


class DamagedCheckpointError(CheckpointError):
    def __init__(self, folder: Path, reason: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {reason}.")


@dataclass(frozen=True)
class Manifest:
    """`identity` maps each thing that a resumed run must share to its `fingerprint` and how it is `shown`."""

    state: dict[str, Any]
    identity: dict[str, dict[str, str]]
    base_model: str
    metrics: dict[str, Any]

    def write(self, folder: Path, known: dict[Path, str] | None = None) -> None:
        """The last file of a checkpoint. Only files with no `known` checksum are read. All are on the disk after it."""
        files = {str(path.relative_to(folder)): checksum for path, checksum in (known or {}).items()}
        names = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
        files |= _checksums(folder, [name for name in names if name not in files])
        content = {"format_version": FORMAT_VERSION, **asdict(self), "files": dict(sorted(files.items()))}
        (folder / MANIFEST).write_text(json.dumps(content, indent=1))
        for path in [*folder.rglob("*"), folder]:
            flush_to_disk(path)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        """Also reads every file, to be sure that it is whole."""
        try:
            content = _content(folder)
            version = content.pop("format_version")
            if version > FORMAT_VERSION:
                raise CheckpointError(f"{folder} has format {version}, and this verl_lite reads {FORMAT_VERSION}.")
            expected = content.pop("files")
            found = _checksums(folder, list(expected))
            manifest = cls(**content)
        except FileNotFoundError as error:
            raise DamagedCheckpointError(folder, f"{os.path.relpath(error.filename, folder)} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise DamagedCheckpointError(folder, f"{MANIFEST} cannot be read ({error!r})") from None
        except OSError as error:
            raise CheckpointError(f"The checkpoint {folder} cannot be read: {error}") from None
        changed = [name for name in expected if found[name] != expected[name]]
        if changed:
            raise DamagedCheckpointError(folder, f"the checksum of {', '.join(changed[:3])} is wrong")
        return manifest


def own_version() -> str | None:
    """None for a checkout that was never installed."""
    try:
        return metadata.version("verl-lite")
    except metadata.PackageNotFoundError:
        return None


def newest_whole(run: Path) -> tuple[Path, Manifest] | None:
    candidates = checkpoints_in(run)
    for path in candidates.values():
        try:
            return path, Manifest.read(path)
        except DamagedCheckpointError as error:
            log.warning(f"{error} Trying the one before it.")
    if candidates:
        raise CheckpointError(f"No checkpoint in {run} is whole. To start again, set trainer.resume_mode=disable.")
    return None


def saved_state(trainer: TrainerConfig) -> dict[str, Any]:
    """The driver's state in the checkpoint that this run would resume from, before its checksums have been read."""
    checkpoint = likely_checkpoint(trainer)
    return unchecked_state(checkpoint) if checkpoint else {}


def likely_checkpoint(trainer: TrainerConfig) -> Path | None:
    """The checkpoint that this run would resume from, unless its checksums turn out wrong."""
    candidates = {
        "auto": checkpoints_in(Path(trainer.default_local_dir)).values(),
        "resume_path": [Path(trainer.resume_from_path or "")],
    }
    return next(filter(unchecked_state, candidates.get(trainer.resume_mode, ())), None)


def unchecked_state(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, KeyError, TypeError):  # A resume reports the damage.
        return dict(_content(folder)["state"])
    return {}


def listed_files(folder: Path) -> dict[str, str]:
    return _content(folder)["files"]


def checkpoint_fingerprint(folder: Path) -> str:
    """A hash that tells one save from another, and that an amendment does not change."""
    content = _content(folder)
    run = dict(content["state"]).get("run")
    text = json.dumps([run, content["files"]])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def amend(folder: Path, state: dict[str, Any], metrics: dict[str, Any]) -> None:
    """Add what a validation found after the save."""
    content = _content(folder)
    saved = (folder / MANIFEST).stat()
    content["state"] |= state
    content["metrics"] |= metrics
    write_whole(folder / MANIFEST, json.dumps(content, indent=1), durable=True)
    os.utime(folder / MANIFEST, ns=(saved.st_atime_ns, saved.st_mtime_ns))  # Pruning takes it for the time of the save.


def _content(folder: Path) -> dict[str, Any]:
    return json.loads((folder / MANIFEST).read_text())


def _checksums(folder: Path, names: list[str]) -> dict[str, str]:
    with ThreadPoolExecutor() as threads:
        return dict(zip(names, threads.map(checksum_of, (folder / name for name in names)), strict=True))
