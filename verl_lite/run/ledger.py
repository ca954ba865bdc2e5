"""Which run wrote which file. Whatever writes, replaces or deletes in a run's folders goes through the ledger."""

import logging
import os
import secrets
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from functools import cache
from pathlib import Path

from verl_lite.run import drafts
from verl_lite.run.files import append_lines, as_lines, fingerprint, write_whole
from verl_lite.run.format_1 import files_of_unrecorded_run
from verl_lite.run.manifest import MANIFEST, checkpoint_fingerprint, listed_files
from verl_lite.utils.checksums import checksum_of
from verl_lite.utils.jsonl import read_rows

log = logging.getLogger("verl_lite")
LEDGER = "written_files.jsonl"
SUPERSEDED = "superseded"
# No content has this fingerprint.
REMOVED = "removed"


@dataclass(frozen=True)
class Entry:
    """`path` is relative where it lies in `folder`. A file that grows has no `fingerprint`, and is known by name."""

    path: str
    run: str
    folder: str
    fingerprint: str | None


class Ledger:
    """`run` is this run's identity. What is in its way, and is not its own, moves to a superseded/ folder beside it.

    ledger = Ledger(folder)
    ledger.continue_from(folder / "global_step_10")  # It is now the run that saved this checkpoint.
    ledger.write(folder / "workers.json", text)
    """

    def __init__(self, folder: Path, run: str | None = None) -> None:
        self.folder = Path(os.path.realpath(folder))
        self.run = run or new_identity()
        self._entries = _read_entries(self.folder)
        self._runs_in = cache(lambda other: {entry.run for entry in _read_entries(Path(other)).values()})
        self._attic = ""  # The name of the dated folder under superseded/.
        self._announced: set[Path] = set()
        self._unwritten: list[Entry] = []
        if not self._entries:
            earlier = new_identity()
            for path, grows in files_of_unrecorded_run(self.folder).items():
                content = None if grows else _content(path)
                self._remember(Entry(self._name(path), earlier, str(self.folder), content))

    def writer_of(self, path: Path) -> str | None:
        """The run of this folder that wrote `path` as it is now."""
        entry = self._entries.get(self._name(path))
        if entry is None or (os.path.isabs(entry.path) and self._is_copied(entry)):
            return None
        is_unchanged = entry.fingerprint is None or entry.fingerprint == _content(path)
        return entry.run if is_unchanged else None

    def owns(self, path: Path) -> bool:
        return self.writer_of(path) == self.run

    def continue_from(self, checkpoint: Path, not_inherited: Iterable[str] = ()) -> bool:
        """Take over what the checkpoint's run wrote here, if that was a run of this folder.

        A copy of a folder becomes a run of its own. It inherits nothing outside itself, nor the `not_inherited` names.
        """
        path = next((place for place in (checkpoint, checkpoint.resolve()) if self.writer_of(place)), None)
        if path is None:
            return False
        saved = self._entries[self._name(path)]
        if not self._is_copied(saved):
            self.run = saved.run
            return True
        for entry in list(self._entries.values()):
            if entry.run == saved.run and not os.path.isabs(entry.path) and entry.path not in not_inherited:
                self._remember(replace(entry, run=self.run, folder=str(self.folder)))
        return True

    def write(self, path: Path, text: str, private: bool = False) -> None:
        self.make_way(path)
        write_whole(path, text, private)
        self._record(path, fingerprint(path))

    def claim(self, path: Path) -> None:
        """Reserve a name for something that grows, or that other code writes."""
        self.make_way(path)
        self._record(path, None)

    def remove(self, path: Path) -> None:
        self.make_way(path)
        path.unlink(missing_ok=True)

    def add_checkpoint(self, draft: Path, final: Path) -> None:
        self.set_aside(final)
        self._record(final, _content(draft))  # Recording first means that a kill leaves no unowned checkpoint.
        draft.rename(final)

    def delete_checkpoint(self, path: Path) -> None:
        """Delete a checkpoint of this run. Whatever was added to it or changed in it since the save is set aside."""
        if path.is_symlink() or not self.owns(path):
            return
        listed = listed_files(path)
        saved_at = (path / MANIFEST).stat().st_mtime_ns

        def is_as_saved(file: Path, name: str) -> bool:
            """A large file is read again only if it was written after the save."""
            summed = checksum_of(file) if file.stat().st_mtime_ns > saved_at else fingerprint(file)
            return listed.get(name, "").startswith(summed)

        for file in [file for file in path.rglob("*") if file.is_symlink() or not file.is_dir()]:
            name = str(file.relative_to(path))
            if name != MANIFEST and (file.is_symlink() or not is_as_saved(file, name)):
                self.set_aside(file, self.folder / SUPERSEDED, f"{path.name}/{name}")
        path.rename(drafts.new_draft_name(self.folder))  # A kill must not leave half of it under its name.
        drafts.discard_drafts(self.folder)
        self._disown(path)

    def make_way(self, path: Path) -> None:
        if not self.owns(path):
            self.set_aside(path)

    def set_aside(self, path: Path, under: Path | None = None, name: str | None = None) -> None:
        if not os.path.lexists(path):
            return
        place = self.place_aside(under or path.parent / SUPERSEDED, name or path.name)
        is_checkpoint = os.path.isfile(path / MANIFEST)
        if path.is_symlink():  # A relative link would point elsewhere from its new place.
            place.symlink_to(os.path.realpath(path))
            path.unlink()
        else:
            shutil.move(path, place)
        if is_checkpoint:
            self._disown(path)

    def place_aside(self, under: Path, name: str) -> Path:
        """A free path for `name`, in the same dated folder as all else that is set aside at this time."""
        while not self._attic or os.path.lexists(under / self._attic / name):
            self._attic = f"{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}"
        attic = under / self._attic
        (attic / name).parent.mkdir(parents=True, exist_ok=True)
        if attic not in self._announced:
            self._announced.add(attic)
            log.info(f"Earlier files that this run would replace, such as {name}, are kept in {attic}.")
        return attic / name

    def _record(self, path: Path, content: str | None) -> None:
        self._append(Entry(self._name(path), self.run, str(self.folder), content))

    def _disown(self, checkpoint: Path) -> None:
        """An equal checkpoint that appears here later was put back by the user, and must not be pruned."""
        entry = self._entries.get(self._name(checkpoint))
        if entry:
            self._append(replace(entry, fingerprint=REMOVED))

    def _append(self, entry: Entry) -> None:
        self._remember(entry)
        append_lines(self.folder / LEDGER, as_lines(map(asdict, self._unwritten)))
        self._unwritten.clear()

    def _remember(self, entry: Entry) -> None:
        if self._entries.get(entry.path) != entry:
            self._entries[entry.path] = entry
            self._unwritten.append(entry)

    def _name(self, path: Path) -> str:
        """Two paths that lead to one file through links have one name."""
        place = Path(os.path.realpath(path.parent), path.name)
        return str(place.relative_to(self.folder) if place.is_relative_to(self.folder) else place)

    def _is_copied(self, entry: Entry) -> bool:
        """Where a folder was moved instead, its run is no longer at the old place."""
        return entry.folder != str(self.folder) and entry.run in self._runs_in(entry.folder)


def new_identity() -> str:
    return secrets.token_hex(6)


def _content(path: Path) -> str:
    try:
        return checkpoint_fingerprint(path) if path.is_dir() else fingerprint(path)
    except (OSError, ValueError, KeyError, TypeError):
        return secrets.token_hex()  # What cannot be read equals nothing.


def _read_entries(folder: Path) -> dict[str, Entry]:
    with suppress(PermissionError):  # It may be another user's folder, from which this one was copied.
        rows = (row for row in read_rows(folder / LEDGER) if row.keys() == Entry.__annotations__.keys())
        return {row["path"]: Entry(**row) for row in rows}
    return {}
