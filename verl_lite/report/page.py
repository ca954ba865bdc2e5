"""Chooses what the report shows, and writes it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup

from verl_lite.config.short_keys import short_keys
from verl_lite.errors import RefusedError
from verl_lite.report.charts import MOST_LINES_IN_DETAIL, PALETTE, color_of, draw_bars, draw_curve, format_number
from verl_lite.report.experiments import Experiment, differences, group_seeds
from verl_lite.report.filters import filters_for
from verl_lite.report.metrics import REWARD, STEP_TIME, choose_metrics, validation_metrics
from verl_lite.report.runs import Run, absolute, read_runs
from verl_lite.run.ledger import Ledger
from verl_lite.utils.redaction import printable

OUTSIDE_THE_STEP = ("step", "testing", "save_checkpoint")
EPISODE_TIMINGS = "timing_s/agent_loop/"  # These are seconds of an episode, which are no phase of a step.
# Beyond these counts, runs are rows of a table with their details folded, and bars give way to numbers.
MOST_RUNS_UNFOLDED, MOST_BARS_A_PHASE = 2, 4
# The prompts and responses of all runs share this many characters, but each keeps at least its two ends.
TEXT_BUDGET, SHORTEST_TEXT = 1_000_000, 600
REPORT_TITLE = re.compile(rb"<title>[^<]* verl-lite</title>")


class Chart(NamedTuple):
    title: str
    note: str
    svg: Markup


class Cost(NamedTuple):
    """`values` has, for each experiment, a number for each phase."""

    title: str
    note: str
    unit: str
    values: list[dict[str, float]]

    @property
    def phases(self) -> list[str]:
        found = sorted({phase for values in self.values for phase in values})
        return sorted(found, key=lambda phase: -sum(values.get(phase, 0) for values in self.values))


def write_report(run_dirs: Sequence[Path], metrics: Sequence[str] = ()) -> Path:
    """Write report.html in the first folder, and return its path. `metrics` are names or globs of more to chart."""
    if not run_dirs:
        raise RefusedError("A report needs at least one run folder.")
    folder = absolute(run_dirs[0])
    try:
        runs = read_runs(run_dirs)
    except OSError as error:
        raise RefusedError(f"Cannot write {folder / 'report.html'}: {error}") from None
    if not runs:
        raise RefusedError(f"No run of the sweep in {folder} has started yet.")
    return write_page(folder, runs, metrics)


def write_page(folder: Path, runs: list[Run], metrics: Sequence[str] = ()) -> Path:
    target = folder / "report.html"
    partial = target.with_name(f".report.{os.getpid()}.html")
    try:
        partial.write_text(_render(folder, runs, metrics), encoding="utf-8", errors="replace")
        if target.exists() and not _is_a_report(target):
            Ledger(folder).set_aside(target)
        partial.replace(target)
    except OSError as error:
        raise RefusedError(f"Cannot write {target}: {error}") from None
    return target


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return REPORT_TITLE.search(file.read(1 << 14)) is not None


def _render(folder: Path, runs: list[Run], metrics: Sequence[str]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    longest = max(SHORTEST_TEXT, TEXT_BUDGET // max(1, sum(map(_count_texts, runs))))
    environment.filters |= {"number": format_number, "shortened": lambda text: _shortened(text, longest)}
    experiments, chosen = group_seeds(runs), choose_metrics(runs, metrics)
    runs = [run for experiment in experiments for run in experiment.runs]
    costs, differing, validation = _costs(experiments), differences(runs), validation_metrics(runs)
    has_bars, is_folded = len(experiments) <= MOST_BARS_A_PHASE, len(runs) > MOST_RUNS_UNFOLDED
    headlines = [_headlines(run, validation) for run in runs]
    return environment.get_template("report.html").render(
        title=folder.name if is_folded else ", ".join(run.name for run in runs),
        runs=runs,
        is_folded=is_folded,
        experiments=experiments,
        experiment_of=[index for index, experiment in enumerate(experiments) for _ in experiment.runs],
        color_of=color_of,
        lines_in_detail=MOST_LINES_IN_DETAIL,
        solid_lines=len(PALETTE),
        headlines=headlines,
        headline_labels=list(dict.fromkeys(label for one in sorted(headlines, key=len)[::-1] for label in one)),
        curves=[Chart(title, metric, draw_curve(experiments, metric)) for metric, title in chosen.titles.items()],
        curves_left_out=chosen.left_out,
        cost_charts=[Chart(one.title, one.note, draw_bars(one.values, one.unit)) for one in costs if has_bars],
        cost_tables=[] if has_bars else costs,
        filters=filters_for(runs),
        differences=differing,
        short_keys=short_keys(differing),
    )


def _count_texts(run: Run) -> int:
    samples = [sample for steps in run.samples.values() for step in steps for sample in step]
    members = [member for groups in run.groups.values() for sample in groups for member in sample["group"]]
    return len(samples) + sum(len(response.get("turns") or [None]) for response in samples + members)


def _shortened(text: Any, longest: int) -> str:
    """Secrets are masked before the cut, which could otherwise leave half of one."""
    text = printable(str(text))
    if len(text) <= longest:
        return text
    half = longest // 2
    return f"{text[:half]}\n[... {len(text) - 2 * half:,} more characters are in samples.jsonl ...]\n{text[-half:]}"


def _headlines(run: Run, validation: list[str]) -> dict[str, str]:
    headlines = {"Steps": f"{run.last_step:,}"}
    first_validation = next((metric for metric in validation if metric in run.metrics), "")
    for label, metric in (("Reward, first and last", REWARD), (first_validation, first_validation)):
        if len(values := run.series(metric).finite):
            ends = [values[0], values[-1]][: len(values)]
            headlines[label] = " → ".join(map(format_number, ends))
    if len(seconds := run.series(STEP_TIME).finite):
        headlines["Median step"] = f"{format_number(np.median(seconds))} s"
    return headlines


def _costs(experiments: list[Experiment]) -> list[Cost]:
    in_step, outside, memory = [], [], []
    for experiment in experiments:
        timings, peaks = (_by_phase(experiment.runs, prefix) for prefix in ("timing_s/", "perf/peak_memory_gb/"))
        # A phase that only some steps have, such as the actor's update in critic warm-up, is spread over all.
        steps = max(map(len, timings.values()), default=1)
        in_step.append(
            {phase: times.sum() / steps for phase, times in timings.items() if phase not in OUTSIDE_THE_STEP}
        )
        outside.append({phase: fmean(timings[phase]) for phase in OUTSIDE_THE_STEP[1:] if phase in timings})
        memory.append({phase: values.max() for phase, values in peaks.items()})
    costs = [
        Cost("Where a step's time goes", "timing_s/*, mean", "s", in_step),
        Cost("Peak memory", "perf/peak_memory_gb/*, highest", "GB", memory),
        Cost("Between steps", "timing_s/*, mean of those that ran", "s", outside),
    ]
    return [cost for cost in costs if any(cost.values)]


def _by_phase(runs: list[Run], prefix: str) -> dict[str, np.ndarray]:
    """Each phase's values from all of these runs."""
    metrics = {metric for run in runs for metric in run.metrics if metric.startswith(prefix)}
    metrics = {metric for metric in metrics if not metric.startswith(EPISODE_TIMINGS)}
    found = {metric: np.concatenate([run.series(metric).finite for run in runs]) for metric in sorted(metrics)}
    return {metric.removeprefix(prefix): values for metric, values in found.items() if len(values)}
