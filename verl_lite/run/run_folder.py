"""The record of a run: its config, metrics, events and dumps. One run holds the folder at a time."""

import json
import logging
import os
import socket
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock

from verl_lite.config.schema import TrainerConfig
from verl_lite.errors import ClusterError, Failure
from verl_lite.run import files, names
from verl_lite.run.files import as_lines, checkpoints_in, dumps_in, read_lines, write_whole
from verl_lite.run.ledger import LEDGER, SUPERSEDED, Ledger, new_identity
from verl_lite.utils.redaction import redact_values

log = logging.getLogger("verl_lite")
EVENT_FIELDS = {"time", "step", "kind", "message"}
# The identity of a `val_only` run starts with this.
EVALUATION = "evaluation-"


class RunFolder(logging.Handler):
    """`root` has the checkpoints, and `path` the record. They differ for `val_only` in a training run's folder.

    While it is held, it also keeps the product's warnings as events.
    """

    ledger: Ledger

    def __init__(self, trainer: TrainerConfig) -> None:
        super().__init__(logging.WARNING)
        self.root = Path(trainer.default_local_dir)
        self.path = self.root
        self.step: int | None = None
        self._trainer = trainer
        self._continues: bool | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(self.root / ".lock", timeout=0)
        holder = self.root / ".holder"
        if (self.root / ".lock").is_symlink():  # A copy made of links must not share the original's lock.
            (self.root / ".lock").unlink()
        try:
            lock.acquire()
        except filelock.Timeout:
            who = holder.read_text() if holder.exists() else "another process"
            raise ClusterError(
                f"Another run ({who}) is writing to {self.root}. Stop it, or change trainer.default_local_dir."
            ) from None
        try:
            write_whole(holder, f"pid {os.getpid()} on {socket.gethostname()}")
            self._open()
            log.handlers.insert(0, self)  # It comes first, because the console may be blocked.
            yield
        finally:
            log.removeHandler(self)
            lock.release()

    def identify(self, checkpoint: Path | None) -> None:
        """The first call decides whether this launch continues a run of this folder, or is a new run."""
        if self._continues is not None:
            return
        if checkpoint is None or self._trainer.val_only:
            self._continues = False
        else:
            self._continues = self.ledger.continue_from(checkpoint, names.LOGGER_RUN_IDS.values())

    def claim_for_loggers(self) -> None:
        for name in filter(None, map(names.LOGGER_FILES.get, self._trainer.logger)):
            self.ledger.claim(self.path / name)
            files.unshare(self.path / name)

    def clear_failure(self) -> None:
        """The name stays reserved, because the driver's sentry may write there."""
        self.ledger.set_aside(self.path / names.FAILURE)
        self.ledger.claim(self.path / names.FAILURE)

    def rewind(self, checkpoint: Path | None, step: int) -> None:
        """Set aside what earlier runs left, and what came after the checkpoint, so that each step is here once."""
        last_kept_step = step if checkpoint else -1
        ledger_before = (self.root / LEDGER).read_bytes()
        self._rewind_checkpoints(checkpoint, last_kept_step)

        self._drop_lines_after(last_kept_step, self.path / names.METRICS)
        self._drop_lines_after(last_kept_step, self.path / names.SAMPLES)
        file_log = self.path / names.LOGGER_FILES["file"]
        if checkpoint and file_log.exists():
            self._drop_lines_after(last_kept_step, file_log)
        if not self._trainer.val_only:
            self._rewind_dumps(last_kept_step)

        for attic in (self.path / SUPERSEDED).glob("*"):
            if checkpoints_in(attic) and not (attic / LEDGER).exists():  # With a ledger, it is a whole run folder.
                write_whole(attic / LEDGER, ledger_before)

    def write_config(self, text: str, private: bool) -> None:
        path = self.path / names.CONFIG
        if not (path.is_file() and path.read_bytes() == text.encode()):
            self.ledger.set_aside(path)
        self.ledger.write(path, text, private)

    def write(self, name: str, text: str | None) -> None:
        """None removes the file."""
        if text is None:
            self.ledger.remove(self.path / name)
        else:
            self.ledger.write(self.path / name, text)

    def dump(self, folder: Path, step: int, records: Iterable[dict[str, Any]]) -> None:
        path = folder / f"{step}.jsonl"
        writer = self.ledger.writer_of(path) or ""
        if writer == self.ledger.run or writer.startswith(EVALUATION):
            self.ledger.set_aside(path)
        elif os.path.lexists(path):
            taken = path
            path = folder / f"{step}.{self.ledger.run}.jsonl"
            log.warning(f"{taken} is not this run's, so these responses go to {path.name} beside it.")
        self.ledger.write(path, as_lines(map(redact_values, records)))

    def emit(self, record: logging.LogRecord) -> None:
        self.note(getattr(record, "event", "warning"), record.getMessage())

    def note(self, kind: str, message: str) -> None:
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        with suppress(OSError):  # On a full disk, the failure itself must still get through.
            self.append(names.EVENTS, [{"time": now, "step": self.step, "kind": kind, "message": message}])

    def write_failure(self, failure: Failure) -> None:
        self.note("failure", failure.message)
        with suppress(OSError):
            self.write(names.FAILURE, json.dumps(failure.to_dict(), indent=2))

    def append(self, name: str, records: Iterable[dict[str, Any]]) -> None:
        files.append_lines(self.path / name, as_lines(map(redact_values, records)))

    def merge_metrics(self, step: int, metrics: dict[str, Any]) -> None:
        """Add to a step's line, or add the line. Values that are there stay."""
        path = self.path / names.METRICS
        self.ledger.claim(path)
        lines = read_lines(path)
        known = next((record for _, record in lines if record.get("step") == step), None)
        merged = {"step": step} | metrics | (known or {})
        if known is None:
            self.append(names.METRICS, [merged])
        elif merged.keys() != known.keys():
            changed = as_lines([merged]).encode()
            write_whole(path, b"".join(changed if record is known else line + b"\n" for line, record in lines))

    def _rewind_checkpoints(self, start: Path | None, last_kept_step: int) -> None:
        for step, path in checkpoints_in(self.path).items():
            if start is not None and path.resolve() == start.resolve():
                continue
            if step > last_kept_step or not (self._continues or self.ledger.owns(path)):
                self.ledger.set_aside(path)

    def _rewind_dumps(self, last_kept_step: int) -> None:
        """A file that no run of this folder wrote is left where it is."""
        for key in names.DUMP_KEYS:
            folder = getattr(self._trainer, key)
            if not folder:
                continue
            for step, path in dumps_in(Path(folder)).items():
                writer = self.ledger.writer_of(path)
                if writer and (step > last_kept_step or writer != self.ledger.run):
                    self.ledger.set_aside(path)

    def _open(self) -> None:
        evaluates = self._trainer.val_only
        prefix = EVALUATION if evaluates else ""
        self.ledger = Ledger(self.root, prefix + new_identity())
        self.path = self.root
        self._continues = None
        if evaluates and self._holds_training():
            self.path = self.root / names.EVALUATIONS / f"{datetime.now():%Y%m%d-%H%M%S}-{self.ledger.run[-4:]}"
            self.path.mkdir(parents=True)
        events = self.path / names.EVENTS  # It is the folder's history, so it goes on from one run to the next.
        if events.exists() and events.stat().st_size and files.first_record(events).keys() != EVENT_FIELDS:
            self.ledger.set_aside(events)

    def _holds_training(self) -> bool:
        record = [self.root / name for name in (names.CONFIG, names.METRICS, names.FAILURE)]
        present = [path for path in (*record, *checkpoints_in(self.root).values()) if path.exists()]
        return not all((self.ledger.writer_of(path) or "").startswith(EVALUATION) for path in present)

    def _drop_lines_after(self, last: int, path: Path) -> None:
        self.ledger.claim(path)
        kept = bytearray()
        dropped = bytearray()
        for line, record in read_lines(path):
            if isinstance(record.get("step"), int) and record["step"] <= last:
                kept += line + b"\n"
            else:
                dropped += line + b"\n"
        if dropped:
            write_whole(self.ledger.place_aside(self.path / SUPERSEDED, path.name), bytes(dropped))
        write_whole(path, bytes(kept))
