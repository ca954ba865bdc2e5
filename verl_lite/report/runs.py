"""Reads a run folder, which may still be growing, into what the report may show of it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from verl_lite.config.keys import flatten
from verl_lite.config.secrets import ASSIGNMENT, masked, masked_line, remember_literals, remember_variables
from verl_lite.errors import RefusedError
from verl_lite.jsonl import Row, parse_row, read_rows
from verl_lite.redaction import printable

RUN_FILES = ("config.yaml", "metrics.jsonl", "events.jsonl", "failure.json")
SAMPLES_SHOWN = 3


class Series(NamedTuple):
    steps: list[int]
    values: list[float]  # NaN where the value was not finite.

    @property
    def finite(self) -> list[float]:
        return [value for value in self.values if math.isfinite(value)]


@dataclass
class Run:
    name: str
    folder: Path
    config_text: str
    settings: dict[str, Any]  # By dotted key.
    metrics: dict[str, Series]
    events: list[Row]
    samples: dict[str, list[list[Row]]]  # By split: those of its first step, then those of its last.
    failure: Row | None

    @property
    def last_step(self) -> int:
        return max((series.steps[-1] for series in self.metrics.values()), default=0)

    @property
    def status(self) -> str:
        if self.failure is not None:
            return "failed"
        marks = [event["kind"] for event in self.events if event.get("kind") not in (None, "warning", "checkpoint")]
        return {"finish": "finished", "stop": "stopped"}.get(marks[-1] if marks else "", "not finished")

    def series(self, metric: str) -> Series:
        return self.metrics.get(metric, Series([], []))


def read_run(folder: Path, name: str) -> Run:
    if not any((folder / file).is_file() for file in RUN_FILES):
        problem = f"it has none of {', '.join(RUN_FILES)}" if folder.is_dir() else "there is no such folder"
        raise RefusedError(f"{folder} is not a run folder: {problem}. Give the run's trainer.default_local_dir.")
    config_text, settings = _config(folder / "config.yaml")
    return Run(
        name=name,
        folder=folder,
        config_text=config_text,
        settings=settings,
        metrics=_metrics(folder / "metrics.jsonl"),
        events=list(read_rows(folder / "events.jsonl")),
        samples=_samples(folder / "samples.jsonl"),
        failure=parse_row(_read_text(folder / "failure.json")),
    )


def _metrics(path: Path) -> dict[str, Series]:
    points: dict[str, dict[int, float]] = {}
    for row in read_rows(path):
        if isinstance(step := row.pop("step", None), int):
            for metric, value in row.items():
                if value is None or isinstance(value, int | float):
                    # A step that was repeated after a restart replaces its first attempt.
                    points.setdefault(metric, {})[step] = math.nan if value is None else value
    return {printable(metric): Series(sorted(at), [at[step] for step in sorted(at)]) for metric, at in points.items()}


def _samples(path: Path) -> dict[str, list[list[Row]]]:
    kept: dict[str, list[list[Row]]] = {}
    for row in read_rows(path):
        groups = kept.setdefault(str(row.get("split")), [])
        if not groups or groups[-1][0].get("step") != row.get("step"):
            groups[1:] = [[row]]
        elif len(groups[-1]) < SAMPLES_SHOWN:
            groups[-1].append(row)
    return kept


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
