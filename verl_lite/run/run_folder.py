"""The files of a run, other than its checkpoints' content. One run holds the folder at a time."""

import json
import logging
import math
import os
import re
import socket
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock

from verl_lite.errors import ClusterError, Failure

log = logging.getLogger("verl_lite")
LATEST = "latest_checkpointed_iteration.txt"
BY_STEP = ("metrics.jsonl", "samples.jsonl")


def json_safe(values: dict[str, Any]) -> dict[str, Any]:
    """JSON has no NaN or infinity."""
    return {name: None if isinstance(v, float) and not math.isfinite(v) else v for name, v in values.items()}


def as_lines(records: Iterable[dict[str, Any]]) -> str:
    return "".join(json.dumps(json_safe(record), default=str) + "\n" for record in records)


def write_whole(path: Path, text: str) -> None:
    """A reader, or a run that was killed here, finds the old content or the new."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")
    draft.write_text(text)
    draft.replace(path)


def checkpoints_in(run: Path) -> dict[int, Path]:
    """By step, newest first."""
    found = {int(match[1]): path for path in run.glob("*") if (match := re.fullmatch(r"global_step_(\d+)", path.name))}
    return dict(sorted(found.items(), reverse=True))


class RunFolder(logging.Handler):
    """While it is held, it also keeps the product's warnings as events."""

    def __init__(self, path: Path) -> None:
        super().__init__(logging.WARNING)
        self.path = path
        self.step: int | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock, holder = filelock.FileLock(self.path / ".lock", timeout=0), self.path / ".holder"
        try:
            lock.acquire()
        except filelock.Timeout:
            who = holder.read_text() if holder.exists() else "another process"
            raise ClusterError(
                f"Another run ({who}) is writing to {self.path}. Stop it, or change trainer.default_local_dir."
            ) from None
        log.handlers.insert(0, self)  # It comes first, because the console may be blocked.
        try:
            holder.write_text(f"pid {os.getpid()} on {socket.gethostname()}")
            yield
        finally:
            log.removeHandler(self)
            lock.release()

    def emit(self, record: logging.LogRecord) -> None:
        self.note(getattr(record, "event", "warning"), record.getMessage())

    def note(self, kind: str, message: str) -> None:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        with suppress(OSError):  # On a full disk, the failure itself must still get through.
            self.append("events.jsonl", [{"time": now, "step": self.step, "kind": kind, "message": message}])

    def write_failure(self, failure: Failure) -> None:
        self.note("failure", failure.message)
        with suppress(OSError):
            write_whole(self.path / "failure.json", json.dumps(failure.to_dict(), indent=2))

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        with (self.path / name).open("a") as file:
            file.write(as_lines(records))

    def merge_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Add to a step's line, or add the line. Values that are there stay."""
        by_step = {record["step"]: record for record in self._read("metrics.jsonl")}
        by_step[step] = {"step": step} | metrics | by_step.get(step, {})
        write_whole(self.path / "metrics.jsonl", as_lines(by_step[step] for step in sorted(by_step)))

    def rewind(self, step: int | None) -> None:
        """Move what came after `step` (None: everything) to superseded/, so that each step is here once."""
        last = -1 if step is None else step
        later = [path for saved, path in checkpoints_in(self.path).items() if saved > last]
        records = {name: self._read(name) for name in BY_STEP}
        undone = {name: [record for record in records[name] if record["step"] > last] for name in BY_STEP}
        if later or any(undone.values()):
            (self.path / "superseded").mkdir(exist_ok=True)
            attic = Path(tempfile.mkdtemp(prefix=f"{datetime.now():%Y%m%d-%H%M%S}-", dir=self.path / "superseded"))
            for path in later:
                path.rename(attic / path.name)
            for name in BY_STEP:
                write_whole(attic / name, as_lines(undone[name]))
            if (self.path / "config.yaml").exists():
                write_whole(attic / "config.yaml", (self.path / "config.yaml").read_text())
            log.info(f"Moved what an earlier attempt wrote{f' after step {step}' if step else ''} to {attic}.")
        for name in BY_STEP:
            write_whole(self.path / name, as_lines(record for record in records[name] if record["step"] <= last))
        if remaining := checkpoints_in(self.path):
            write_whole(self.path / LATEST, str(max(remaining)))
        else:
            (self.path / LATEST).unlink(missing_ok=True)

    def _read(self, name: str) -> list[dict[str, Any]]:
        records = []
        with suppress(FileNotFoundError):
            for line in (self.path / name).read_text().splitlines():
                with suppress(ValueError):  # A kill can leave half a line.
                    records.append(json.loads(line))
        return records
