"""What earlier launches of a sweep mean for this one: which folder is a run's, and whether it still has work."""

from pathlib import Path
from typing import NamedTuple

from verl_lite.cli.sweep.naming import checksum, run_name
from verl_lite.config.changed_defaults import EARLIER_DEFAULTS
from verl_lite.config.keys import FIELDS, is_set, value_of
from verl_lite.config.relaunch import DUMP_FOLDERS, RUN_FOLDER
from verl_lite.config.schema import Config
from verl_lite.config.secrets import masked
from verl_lite.run.contents import ROW_CODE_KEYS, content_checksums, content_of
from verl_lite.run.files import checkpoints_in
from verl_lite.run.resuming import LENGTH_AND_BOOKKEEPING
from verl_lite.run.sweep_folder import Launch, SweepFolder, milestones_in

# These say where results go and how a run is picked up, so a sweep that was moved or renamed stays finished.
NOT_COMPARED = (RUN_FOLDER, *DUMP_FOLDERS, "trainer.experiment_name", "trainer.resume_mode")
# A checkpoint cannot be resumed on other training rows.
TRAINING_ROWS = {content_of(key) for key in ("data.train_files", *ROW_CODE_KEYS)}
IS_SET = " is set"


class Wanted(NamedTuple):
    """A run that needs a folder in `parent`."""

    parent: Path
    values: dict[str, str]
    settings: dict[str, str]


class Action(NamedTuple):
    """What this launch does with a run. `description` says so in words."""

    description: str
    resume_mode: str
    trains: bool = True


def settings_of(config: Config) -> dict[str, str]:
    """Secrets are masked first, so a new API key is no change, and no checksum is that of a secret."""
    values = {key: value_of(config, key) for key in FIELDS if key not in NOT_COMPARED}
    settings = {key: checksum(repr(masked(value, key))) for key, value in values.items()}
    settings |= {key + IS_SET: str(is_set(config, key)) for key in EARLIER_DEFAULTS}
    return settings | content_checksums(config)


def choose_folders(sweep: SweepFolder, runs: list[Wanted]) -> list[Path]:
    """A run keeps the folder that it had, even where a key has joined the sweep or left it and so changed its name."""
    earlier = {sweep.path / launch.folder: launch for launch in sweep.launches}
    chosen: dict[int, Path] = {}
    for matches in (_has_same_settings, _has_same_values):
        for index, run in enumerate(runs):
            if index in chosen:
                continue
            own = (path for path, launch in earlier.items() if path.parent == run.parent and matches(run, launch))
            if folder := next(own, None):
                chosen[index] = folder
                del earlier[folder]
    # Some file systems take names that differ only in case for one.
    taken = {str(folder).lower() for folder in (*chosen.values(), *earlier)}
    for index, run in enumerate(runs):
        if index not in chosen:
            folder = run.parent / run_name(run.values)
            while str(folder).lower() in taken:
                folder = run.parent / f"{run_name(run.values)}-{checksum([folder.name, run.values])[:6]}"
            chosen[index] = folder
            taken.add(str(folder).lower())
    return [chosen[index] for index in range(len(runs))]


def next_action(sweep: SweepFolder, folder: Path, settings: dict[str, str], resume_mode: str) -> Action:
    """The user's `resume_mode` says only where a run first starts from."""
    if (launch := sweep.launch_behind(folder)) is None:
        return Action("starts", resume_mode)
    changed, is_finished = _changed_keys(launch, settings), milestones_in(folder)[-1] == "finish"
    if is_finished and not changed:
        return Action("is finished", resume_mode, trains=False)
    reason = f" (changed: {', '.join(changed)})" if changed else ""
    can_go_on = LENGTH_AND_BOOKKEEPING.issuperset(changed) if is_finished else TRAINING_ROWS.isdisjoint(changed)
    if checkpoints_in(folder) and can_go_on:
        return Action(f"resumes{reason}", "auto")
    is_in_the_way = resume_mode == "auto" and checkpoints_in(folder)
    return Action(f"starts again{reason}", "disable" if is_in_the_way else resume_mode)


def _changed_keys(launch: Launch, settings: dict[str, str]) -> list[str]:
    """A key that the earlier release did not have is left out."""
    differing = [key for key, value in settings.items() if launch.settings.get(key, value) != value]
    return [key for key in differing if not key.endswith(IS_SET) and not _is_a_new_default(key, launch, settings)]


def _is_a_new_default(key: str, launch: Launch, settings: dict[str, str]) -> bool:
    """A run keeps the defaults with which it started, so a key that neither launch set has not changed."""
    if settings.get(key + IS_SET) != "False":
        return False
    if key + IS_SET in launch.settings:
        return launch.settings[key + IS_SET] == "False"
    return launch.settings[key] == checksum(repr(EARLIER_DEFAULTS[key]))


def _has_same_settings(run: Wanted, launch: Launch) -> bool:
    """The values count too, since settings cannot tell two secrets or two experiment names apart."""
    agree = all(launch.values.get(key, value) == value for key, value in run.values.items())
    changed = [key for key in _changed_keys(launch, run.settings) if key in FIELDS]
    return agree and (LENGTH_AND_BOOKKEEPING - run.values.keys()).issuperset(changed)


def _has_same_values(run: Wanted, launch: Launch) -> bool:
    return run.values == launch.values
