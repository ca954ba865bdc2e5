"""The record in a sweep's folder: which runs it has, and with which settings each was launched."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import filelock

from verl_lite.errors import ClusterError
from verl_lite.run import names
from verl_lite.run.files import append_lines
from verl_lite.run.ledger import Ledger
from verl_lite.utils.jsonl import read_rows

RECORD = "sweep.jsonl"
TABLE = "sweep.csv"
# Every launch of a sweep writes under this one identity, so each may replace the table of the one before.
IDENTITY = "sweep"


@dataclass(frozen=True)
class Launch:
    """A start of one run. `folder` is relative to the sweep's, and `settings` has a checksum of each key's value.

    `milestones` is how many the run's folder had before, which later tells whether this launch got anywhere.
    """

    folder: str
    values: dict[str, str]
    settings: dict[str, str]
    milestones: int


def milestones_in(run_folder: Path) -> list[str]:
    """The events after which a folder's metrics and checkpoints are those of the launch that noted them."""
    kinds = (event.get("kind") for event in read_rows(run_folder / names.EVENTS))
    return [kind for kind in kinds if kind in ("start", "resume", "finish")]


class SweepFolder:
    """Reading it creates nothing. Writing needs it to be `held`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        rows = list(read_rows(path / RECORD))
        self.launches = [Launch(**row) for row in rows if row.keys() == Launch.__annotations__.keys()]
        lists = [row["runs"] for row in rows if row.keys() == {"runs"} and isinstance(row["runs"], list)]
        self.latest_runs = [path / str(folder) for folder in lists[-1]] if lists else []

    def launch_behind(self, run_folder: Path) -> Launch | None:
        """The launch whose results the folder holds now. One that failed before it started has changed nothing."""
        reached = len(milestones_in(run_folder))
        own = (launch for launch in reversed(self.launches) if self.path / launch.folder == run_folder)
        return next((launch for launch in own if launch.milestones < reached), None)

    @contextmanager
    def held(self, run_folders: list[Path]) -> Iterator[None]:
        lock = filelock.FileLock(self.path / ".sweep.lock", timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise ClusterError(
                f"Another sweep is writing to {self.path}. Stop it, or change trainer.default_local_dir."
            ) from None
        except OSError as error:
            raise ClusterError(f"The sweep's folder {self.path} cannot be written: {error.strerror}.") from None
        try:
            Ledger(self.path, IDENTITY).claim(self.path / RECORD)
            self._append({"runs": [str(folder.relative_to(self.path)) for folder in run_folders]})
            yield
        finally:
            lock.release()

    def note_launch(self, run_folder: Path, values: dict[str, str], settings: dict[str, str]) -> None:
        folder = str(run_folder.relative_to(self.path))
        self.launches.append(Launch(folder, values, settings, len(milestones_in(run_folder))))
        self._append(asdict(self.launches[-1]))

    def write_table(self, text: str) -> Path:
        Ledger(self.path, IDENTITY).write(self.path / TABLE, text)
        return self.path / TABLE

    def _append(self, row: dict) -> None:
        append_lines(self.path / RECORD, json.dumps(row) + "\n")
