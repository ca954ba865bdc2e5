"""What earlier launches of a sweep mean for this one: which folder is a run's, and whether it still has work."""

from pathlib import Path
from typing import NamedTuple

from verl_lite.cli.sweep.naming import checksum, run_name
from verl_lite.config.keys import FIELDS, value_of
from verl_lite.config.relaunch import DUMP_FOLDERS, RUN_FOLDER
from verl_lite.config.schema import Config
from verl_lite.config.secrets import masked
from verl_lite.run.files import checkpoints_in
from verl_lite.run.sweep_folder import Launch, SweepFolder, milestones_in

# These say where results go and how a run is picked up, so a sweep that was moved or renamed stays finished.
NOT_COMPARED = (RUN_FOLDER, *DUMP_FOLDERS, "trainer.experiment_name", "trainer.resume_mode")
# A finished run may go on from its checkpoint after these have changed. Any other change would mix two experiments.
LENGTH_AND_BOOKKEEPING = {
    f"trainer.{name}"
    for name in (
        *("total_training_steps", "total_epochs", "save_freq", "test_freq", "max_actor_ckpt_to_keep"),
        *("max_restarts", "logger", "log_val_generations", "project_name"),
    )
}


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
    return {key: checksum(repr(masked(value, key))) for key, value in values.items()}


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
    if checkpoints_in(folder) and (not is_finished or LENGTH_AND_BOOKKEEPING.issuperset(changed)):
        return Action(f"resumes{reason}", "auto")
    is_in_the_way = resume_mode == "auto" and checkpoints_in(folder)
    return Action(f"starts again{reason}", "disable" if is_in_the_way else resume_mode)


def _changed_keys(launch: Launch, settings: dict[str, str]) -> list[str]:
    """A key that the earlier release did not have is left out."""
    return [key for key, value in settings.items() if launch.settings.get(key, value) != value]


def _has_same_settings(run: Wanted, launch: Launch) -> bool:
    """The values count too, since settings cannot tell two secrets or two experiment names apart."""
    agree = all(launch.values.get(key, value) == value for key, value in run.values.items())
    return agree and (LENGTH_AND_BOOKKEEPING - run.values.keys()).issuperset(_changed_keys(launch, run.settings))


def _has_same_values(run: Wanted, launch: Launch) -> bool:
    return run.values == launch.values
