"""Finds the runs that are seeds of one config, and the keys in which runs differ."""

from collections.abc import Sequence
from dataclasses import dataclass

from verl_lite.config.keys import FIELDS
from verl_lite.config.relaunch import DUMP_FOLDERS, RUN_FOLDER
from verl_lite.config.short_keys import short_keys
from verl_lite.report.runs import Run

SEED_KEYS = ("trainer.seed", "data.seed")
NAMING_KEYS = ("trainer.project_name", "trainer.experiment_name", "trainer.resume_mode", RUN_FOLDER, *DUMP_FOLDERS)
DATE_KEY = "data.template_date"  # Seeds of one config may be launched on different days.
LONGEST_LABEL = 70


@dataclass
class Experiment:
    """One config, with a run for each of its seeds. It has one colour and one line on each chart."""

    label: str
    runs: list[Run]


def group_seeds(runs: Sequence[Run]) -> list[Experiment]:
    """Two runs with the same config and the same seed stay apart, since something outside the config must differ."""
    groups: list[tuple[dict[str, str], list[Run]]] = []
    for run in runs:
        own = {key: value for key, value in _compared_settings(run).items() if key not in (*SEED_KEYS, DATE_KEY)}
        for settings, members in groups:
            if run.settings and settings == own and _seeds(run) not in map(_seeds, members):
                members.append(run)
                break
        else:
            groups.append((own, [run]))
    labels = _labels([members for _, members in groups])
    return [Experiment(label, members) for label, (_, members) in zip(labels, groups, strict=True)]


def differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """Each key whose value differs, with every run's value. It is empty for a run that lacks the key."""
    settings = [_compared_settings(run) for run in runs]
    keys = dict.fromkeys(key for one in settings for key in one)
    values = {key: [one.get(key, "") for one in settings] for key in keys}
    # A run of an earlier release lacks the newer keys, but a free-form key that only one run has is a difference.
    return {key: row for key, row in values.items() if len(set(row) - ({""} if key in FIELDS else set())) > 1}


def _compared_settings(run: Run) -> dict[str, str]:
    """A path inside the run's own folder is the same setting in every run."""
    settings = {key: str(value) for key, value in run.settings.items() if key not in NAMING_KEYS}
    if folder := run.settings.get(RUN_FOLDER):
        return {key: value.replace(f"{folder}/", "RUN_DIR/") for key, value in settings.items()}
    return settings


def _seeds(run: Run) -> list[object]:
    return [run.settings.get(key) for key in SEED_KEYS]


def _labels(groups: list[list[Run]]) -> list[str]:
    """A run's name would name one seed, so the settings that differ are the label wherever they are short enough."""
    names = [members[0].name + (" and other seeds" if len(members) > 1 else "") for members in groups]
    if all(len(members) == 1 for members in groups):
        return names
    found = differences([one[0] for one in groups])
    differing = {key: row for key, row in found.items() if key not in (*SEED_KEYS, DATE_KEY)}
    short = short_keys(differing)
    labels = [
        " ".join(f"{short[key]}={row[index].rpartition('/')[2]}" for key, row in differing.items())
        for index in range(len(groups))
    ]
    are_usable = len(set(labels)) == len(labels) and all(0 < len(label) <= LONGEST_LABEL for label in labels)
    return labels if are_usable else names
