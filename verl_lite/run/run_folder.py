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
from verl_lite.redaction import redact_values
from verl_lite.run import files, names
from verl_lite.run.files import as_lines, checkpoints_in, dumps_in, read_lines, write_whole
from verl_lite.run.ledger import LEDGER, SUPERSEDED, Ledger, new_identity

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
        self.root = self.path = Path(trainer.default_local_dir)
        self.step: int | None = None
        self._trainer = trainer
        self._continues: bool | None = None

    @contextmanager
    def held(self) -> Iterator[None]:
        self.root.mkdir(parents=True, exist_ok=True)
        lock, holder = filelock.FileLock(self.root / ".lock", timeout=0), self.root / ".holder"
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
        if self._continues is None:
            resumed = None if self._trainer.val_only else checkpoint
            self._continues = bool(resumed and self.ledger.continue_from(resumed, names.LOGGER_RUN_IDS.values()))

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
        ledger, last = self.ledger, step if checkpoint else -1
        ledger_before = (self.root / LEDGER).read_bytes()
        for saved, path in checkpoints_in(self.path).items():
            is_start = checkpoint is not None and path.resolve() == checkpoint.resolve()
            if not is_start and (saved > last or not (self._continues or ledger.owns(path))):
                ledger.set_aside(path)
        for name in (names.METRICS, names.SAMPLES):
            self._drop_lines_after(last, self.path / name)
        if not self._trainer.val_only:
            for folder in filter(None, (getattr(self._trainer, key) for key in names.DUMP_KEYS)):
                for dumped, path in dumps_in(Path(folder)).items():
                    if (writer := ledger.writer_of(path)) and (dumped > last or writer != ledger.run):
                        ledger.set_aside(path)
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
            taken, path = path, folder / f"{step}.{self.ledger.run}.jsonl"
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

    def _open(self) -> None:
        evaluates = self._trainer.val_only
        self.ledger = Ledger(self.root, EVALUATION * evaluates + new_identity())
        self.path, self._continues = self.root, None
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
        kept, dropped = bytearray(), bytearray()
        for line, record in read_lines(path):
            is_earlier = isinstance(record.get("step"), int) and record["step"] <= last
            (kept if is_earlier else dropped).extend(line + b"\n")
        if dropped:
            write_whole(self.ledger.place_aside(self.path / SUPERSEDED, path.name), bytes(dropped))
        write_whole(path, bytes(kept))
