"""Reads a run folder, which may still be growing, into what the report may show of it."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from verl_lite.config.keys import flatten
from verl_lite.config.secrets import ASSIGNMENT, masked, masked_line, remember_literals, remember_variables
from verl_lite.errors import RefusedError
from verl_lite.report.series import EMPTY, Series, read_metrics
from verl_lite.run.sweep_folder import SweepFolder
from verl_lite.utils.jsonl import Row, parse_row, read_rows

RUN_FILES = ("config.yaml", "metrics.jsonl", "events.jsonl", "failure.json")
SAMPLES_SHOWN = 3


@dataclass
class Run:
    name: str
    folder: Path
    config_text: str
    settings: dict[str, Any]  # By dotted key.
    metrics: dict[str, Series]
    events: list[Row]
    samples: dict[str, list[list[Row]]]  # By split: those of its first step, then those of its last.
    groups: dict[str, list[Row]]  # By split: the first and the last sample that has its whole group.
    failure: Row | None

    @property
    def last_step(self) -> int:
        return max((int(series.steps[-1]) for series in self.metrics.values()), default=0)

    @property
    def status(self) -> str:
        if self.failure is not None:
            return "failed"
        marks = [event["kind"] for event in self.events if event.get("kind") not in (None, "warning", "checkpoint")]
        return {"finish": "finished", "stop": "stopped"}.get(marks[-1] if marks else "", "not finished")

    def series(self, metric: str) -> Series:
        return self.metrics.get(metric, EMPTY)


def read_runs(folders: Sequence[Path]) -> list[Run]:
    """A sweep's folder stands for those runs of its latest launch that have started."""
    found: list[Path] = []
    for folder in map(absolute, folders):
        swept = SweepFolder(folder).latest_runs
        found += filter(_is_a_run, [folder, *swept]) if swept else [folder]
    found = list(dict.fromkeys(found))
    return [read_run(folder, name) for folder, name in zip(found, _short_names(found), strict=True)]


def absolute(folder: Path) -> Path:
    return Path(os.path.abspath(Path(folder).expanduser()))


def read_run(folder: Path, name: str) -> Run:
    if not _is_a_run(folder):
        problem = f"it has none of {', '.join(RUN_FILES)}" if folder.is_dir() else "there is no such folder"
        raise RefusedError(f"{folder} is not a run folder: {problem}. Give the run's trainer.default_local_dir.")
    config_text, settings = _config(folder / "config.yaml")
    samples, groups = _samples(folder / "samples.jsonl")
    return Run(
        name=name,
        folder=folder,
        config_text=config_text,
        settings=settings,
        metrics=read_metrics(folder / "metrics.jsonl"),
        events=list(read_rows(folder / "events.jsonl")),
        samples=samples,
        groups=groups,
        failure=parse_row(_read_text(folder / "failure.json")),
    )


def _is_a_run(folder: Path) -> bool:
    return any((folder / file).is_file() for file in RUN_FILES)


def _short_names(folders: list[Path]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]


def _samples(path: Path) -> tuple[dict[str, list[list[Row]]], dict[str, list[Row]]]:
    samples: dict[str, list[list[Row]]] = {}
    groups: dict[str, list[Row]] = {}
    for row in read_rows(path):
        steps = samples.setdefault(split := str(row.get("split")), [])
        if not steps or steps[-1][0].get("step") != row.get("step"):
            steps[1:] = [[row]]
        elif sum(one.get("source") == row.get("source") for one in steps[-1]) < SAMPLES_SHOWN:
            steps[-1].append(row)
        if isinstance(row.get("group"), list):
            groups.setdefault(split, [])[1:] = [row]
    return samples, groups


def _config(path: Path) -> tuple[str, dict[str, Any]]:
    """Its text and its settings, masked. Its secrets are remembered, since an older run's other files hold them too."""
    try:
        tree = yaml.safe_load(text := _read_text(path))
    except PermissionError:  # It holds a secret of another user's.
        return "Only its owner can read config.yaml.", {}
    except yaml.YAMLError:
        tree = None
    if not isinstance(tree, dict):
        for name, value in ASSIGNMENT.findall(text):
            remember_literals(value.strip("'\""), name)
        return "\n".join(map(masked_line, text.splitlines())), {}
    remember_literals(tree)
    remember_variables(dict(flatten("", tree)))
    tree = masked(tree)
    return yaml.safe_dump(tree, sort_keys=False, allow_unicode=True), dict(flatten("", tree))


def _read_text(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
