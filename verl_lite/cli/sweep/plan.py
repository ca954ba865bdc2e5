"""From a command line with sweeps to each run's config and folder."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from textwrap import indent

from hydra.core.override_parser.types import Quote, QuotedString

from verl_lite.cli.sweep.history import Action, Wanted, choose_folders, next_action, settings_of
from verl_lite.config.keys import value_of
from verl_lite.config.loading import load_config
from verl_lite.config.references import escape
from verl_lite.config.relaunch import DUMP_FOLDERS, RUN_FOLDER
from verl_lite.config.schema import Config
from verl_lite.config.sources import find_file
from verl_lite.config.sweeps import Combination, expand
from verl_lite.errors import ConfigError, RefusedError
from verl_lite.run.sweep_folder import SweepFolder

log = logging.getLogger("verl_lite")
EXPERIMENT = "trainer.experiment_name"
MOST_LISTED = 12
Load = Callable[[Sequence[str]], Config]


@dataclass(frozen=True)
class SweepRun:
    """`values` are the swept ones as they may be shown, and `settings` has a checksum of each key's value."""

    values: dict[str, str]
    folder: Path
    config: Config
    settings: dict[str, str]
    action: Action

    @property
    def name(self) -> str:
        return self.folder.name


@dataclass
class Sweep:
    """`size` counts every combination. One whose config does not load is among the `refusals`, and has no run."""

    folder: SweepFolder
    size: int
    runs: list[SweepRun] = field(default_factory=list)
    refusals: list[tuple[dict[str, str], str]] = field(default_factory=list)

    def refuse_bad_runs(self) -> None:
        """Raise one error for all of them, which gives each reason once."""
        if not self.refusals:
            return
        by_reason: dict[str, list[str]] = {}
        for values, reason in self.refusals:
            by_reason.setdefault(reason, []).append(" ".join(f"{key}={value}" for key, value in values.items()))
        parts = [f"{len(self.refusals)} of the sweep's {self.size} runs cannot start, so none was started."]
        for reason, labels in by_reason.items():
            is_common = len(labels) == self.size and (self.size > MOST_LISTED or not labels[0])
            parts.append("\n".join(["Every run" if is_common else "\n".join(labels), indent(reason, "    ")]))
        raise ConfigError("\n\n".join(parts))


def plan_sweep(overrides: Sequence[str], config_name: str, config_path: str | None) -> Sweep:
    """Reads the configs and what earlier launches left, and writes nothing."""
    load = partial(load_config, config_name=config_name, config_path=config_path)
    combinations = expand(overrides, find_file(config_name, config_path))
    configs, reasons = {}, {}
    with each_message_once():
        for combination in combinations:
            try:
                configs[combination] = load(combination.overrides)
            except RefusedError as error:
                reasons[combination] = str(error)
    with _no_notices():
        configs = _at_one_time(configs, load)
        parents = {one: _absolute(config.trainer.default_local_dir) for one, config in configs.items()}
        root = Path(os.path.commonpath(list(parents.values()))) if parents else Path.cwd()
        sweep = Sweep(SweepFolder(root), len(combinations))
        sweep.refusals += [(combination.shown_values(), reason) for combination, reason in reasons.items()]
        wanted = [Wanted(parents[one], one.shown_values(), settings_of(config)) for one, config in configs.items()]
        folders = choose_folders(sweep.folder, wanted)
        for (combination, config), (_, values, settings), folder in zip(configs.items(), wanted, folders, strict=True):
            config = _in_own_folder(combination, config, folder, load)
            action = next_action(sweep.folder, folder, settings, config.trainer.resume_mode)
            if action.resume_mode != config.trainer.resume_mode:
                config = config.with_values({"trainer.resume_mode": action.resume_mode})
            sweep.runs.append(SweepRun(values, folder, config, settings, action))
    return sweep


@contextmanager
def each_message_once() -> Iterator[None]:
    """Most warnings hold for every run of a sweep."""
    seen: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        known = record.getMessage() in seen
        seen.add(record.getMessage())
        return not known

    with _filtered(is_new):
        yield


@contextmanager
def _no_notices() -> Iterator[None]:
    """The first loading has given them already."""
    with _filtered(lambda record: False):
        yield


@contextmanager
def _filtered(keeps: Callable[[logging.LogRecord], bool]) -> Iterator[None]:
    log.addFilter(keeps)
    try:
        yield
    finally:
        log.removeFilter(keeps)


def _at_one_time(configs: dict[Combination, Config], load: Load) -> dict[Combination, Config]:
    """A name made with `${now:...}` changes while the configs load, which would scatter the runs over folders."""
    if not configs:
        return configs
    combination, first = next(iter(configs.items()))
    again = load(combination.overrides)
    timed = {key: value_of(first, key) for key in (RUN_FOLDER, EXPERIMENT)}
    timed = {key: value for key, value in timed.items() if value != value_of(again, key)}
    return {one: config.with_values(timed) for one, config in configs.items()} if timed else configs


def _in_own_folder(combination: Combination, shared: Config, folder: Path, load: Load) -> Config:
    """It is loaded again, so that a value such as `${trainer.default_local_dir}/dumps` follows the run."""
    own = {RUN_FOLDER: str(folder), EXPERIMENT: f"{shared.trainer.experiment_name}-{folder.name}"}
    words = [f"{key}={QuotedString(escape(value), Quote.single).with_quotes()}" for key, value in own.items()]
    config = load([*combination.overrides, *words])
    dumps = {}
    for key in DUMP_FOLDERS:
        place = value_of(config, key)
        if place and (place == value_of(shared, key) or folder.name not in place):
            path = _absolute(place)
            is_inside = path.is_relative_to(folder.parent)
            dumps[key] = str(folder / path.relative_to(folder.parent) if is_inside else path / folder.name)
    return config.with_values(dumps) if dumps else config


def _absolute(path: str) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))
