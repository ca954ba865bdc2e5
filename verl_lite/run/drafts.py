"""The folder in which a checkpoint is written before it gets its name, and the checks that it is whole."""

import re
import secrets
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from verl_lite.errors import Failure, RunFailedError
from verl_lite.utils.checksums import size_in

UNFINISHED = ".unfinished"
# NFS shows another node's writes late, by default up to a minute.
SHARED_FOLDER_WAIT_S = 70
DISK_FULL = re.compile(r"No space left on device|Disk quota exceeded")


def new_draft_name(run: Path) -> Path:
    """NFS caches names too, so another node would take a name that was used before for the folder that had it."""
    return run / f"{UNFINISHED}-{secrets.token_hex(6)}"


def discard_drafts(run: Path) -> None:
    for path in run.glob(f"{UNFINISHED}*"):
        if re.fullmatch(rf"{re.escape(UNFINISHED)}(-[0-9a-f]{{12}})?", path.name):
            shutil.rmtree(path, ignore_errors=True)


def check_shards(listed: dict[Path, int], written: dict[Path, str]) -> None:
    """Each file that the metadata lists must be one that a rank wrote, and this node must see all of it."""
    deadline = time.monotonic() + SHARED_FOLDER_WAIT_S
    for path, needed in listed.items():
        size = size_in(written.get(path, "0:"))
        while size >= needed and _size(path) != size and time.monotonic() < deadline:
            time.sleep(0.5)
        if _size(path) != size or size < needed:
            message = (
                f"The checkpoint is not whole: {path} has {_size(path)} bytes here, its rank wrote {size}, and the "
                f"metadata needs {needed}. Check that every node mounts the run folder's file system."
            )
            raise RunFailedError(Failure("raised", message, method="save"))


@contextmanager
def full_disk_explained(run: Path, needed: int) -> Iterator[None]:
    """`needed` is an estimate of the checkpoint's bytes."""
    free = shutil.disk_usage(run).free
    try:
        yield
    except Exception as error:  # The workers, this process and safetensors each report it in a class of their own.
        cause = DISK_FULL.search(str(error))
        if not cause:
            raise
        disk = next(place for place in (run.resolve(), *run.resolve().parents) if place.is_mount())
        message = (
            f"{cause[0]}: the disk at {disk} has no room for a checkpoint in {run}. One needs about {needed:,} bytes, "
            f"and {free:,} were free. Make room, lower trainer.max_actor_ckpt_to_keep, or move the run folder."
        )
        if isinstance(error, RunFailedError):
            error.failure.message = message
            raise
        raise RunFailedError(Failure("raised", message, method="save")) from error


def _size(path: Path) -> int:
    with suppress(FileNotFoundError), path.open("rb") as file:  # On NFS, opening asks the server, and stat may not.
        return file.seek(0, 2)
    return 0
