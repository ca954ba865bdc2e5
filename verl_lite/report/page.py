"""Chooses what the report shows, and writes it."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

import jinja2
from markupsafe import Markup

from verl_lite.errors import RefusedError
from verl_lite.redaction import printable
from verl_lite.report.charts import color_of, draw_bars, draw_curve, format_number
from verl_lite.report.runs import Run, read_run
from verl_lite.run.ledger import Ledger

REWARD, STEP_TIME = "critic/score/mean", "timing_s/step"
TRAINING_CURVES = {
    "actor/kl_loss": "KL from the reference",
    "actor/reward_kl_penalty": "KL from the reference, in the reward",
    "actor/ppo_kl": "KL from the old policy",
    "actor/entropy": "Entropy",
    "actor/grad_norm": "Gradient norm",
    "response_length/mean": "Response length",
    "response_length/clip_ratio": "Responses cut off",
    "num_turns/mean": "Turns in an episode",
    "tools/call_frequency": "Tool calls in an episode",
    "tools/failure_frequency": "Calls that failed",
    "timing_s/agent_loop/tool_calls/mean": "Seconds in tools, for an episode",
    "critic/vf_loss": "Value loss",
    "training/rollout_probs_diff_mean": "Rollout against trainer",
    STEP_TIME: "Seconds a step",
}
OUTSIDE_THE_STEP = ("step", "testing", "save_checkpoint")
NAMING_KEYS = ("trainer.experiment_name", "trainer.default_local_dir")
MOST_VALIDATION_CURVES = 12
REPORT_TITLE = re.compile(rb"<title>[^<]* verl-lite</title>")


class Chart(NamedTuple):
    title: str
    note: str
    svg: Markup


def write_report(run_dirs: Sequence[Path]) -> Path:
    """Write report.html in the first folder, and return its path."""
    folders = list(dict.fromkeys(Path(os.path.abspath(Path(folder).expanduser())) for folder in run_dirs))
    if not folders:
        raise RefusedError("A report needs at least one run folder.")
    target = folders[0] / "report.html"
    partial = target.with_name(f".report.{os.getpid()}.html")
    try:
        runs = [read_run(folder, name) for folder, name in zip(folders, _short_names(folders), strict=True)]
        partial.write_text(_render(runs), encoding="utf-8", errors="replace")
        if target.exists() and not _is_a_report(target):
            Ledger(folders[0]).set_aside(target)
        partial.replace(target)
    except OSError as error:
        raise RefusedError(f"Cannot write {target}: {error}") from None
    return target


def _is_a_report(path: Path) -> bool:
    with path.open("rb") as file:
        return REPORT_TITLE.search(file.read(1 << 14)) is not None


def _short_names(folders: list[Path]) -> list[str]:
    """The fewest last parts of the paths that tell them apart."""
    depth = 1
    while len({folder.parts[-depth:] for folder in folders}) < len(folders):
        depth += 1
    return [str(Path(*folder.parts[-depth:])) for folder in folders]


def _render(runs: list[Run]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
    )
    environment.filters["number"] = format_number
    validation = sorted({metric for run in runs for metric in run.metrics if metric.startswith("val-core/")})
    validation.sort(key=lambda metric: "/mean@" not in metric)
    titles = {REWARD: "Reward"} | dict.fromkeys(validation[:MOST_VALIDATION_CURVES], "Validation") | TRAINING_CURVES
    curves = [
        Chart(title, metric, draw_curve(runs, metric))
        for metric, title in titles.items()
        if any(run.series(metric).finite for run in runs)
    ]
    return environment.get_template("report.html").render(
        runs=runs,
        color_of=color_of,
        headlines=[_headlines(run, validation) for run in runs],
        curves=curves,
        curves_left_out=len(validation[MOST_VALIDATION_CURVES:]),
        costs=_costs(runs),
        differences=_differences(runs),
    )


def _headlines(run: Run, validation: list[str]) -> list[tuple[str, str]]:
    headlines = [("Steps", f"{run.last_step:,}")]
    first_validation = next((metric for metric in validation if metric in run.metrics), "")
    for label, metric in (("Reward, first and last", REWARD), (first_validation, first_validation)):
        if values := run.series(metric).finite:
            ends = [values[0], values[-1]][: len(values)]
            headlines.append((label, " → ".join(map(format_number, ends))))
    if seconds := run.series(STEP_TIME).finite:
        headlines.append(("Median step", f"{format_number(median(seconds))} s"))
    return headlines


def _costs(runs: list[Run]) -> list[Chart]:
    in_step, outside, memory = [], [], []
    for run in runs:
        timings = _by_phase(run, "timing_s/")
        # A phase that only some steps have, such as the actor's update in critic warm-up, is spread over all.
        steps = max(map(len, timings.values()), default=1)
        in_step.append({phase: sum(times) / steps for phase, times in timings.items() if phase not in OUTSIDE_THE_STEP})
        outside.append({phase: fmean(timings[phase]) for phase in OUTSIDE_THE_STEP[1:] if phase in timings})
        memory.append({phase: max(peaks) for phase, peaks in _by_phase(run, "perf/peak_memory_gb/").items()})
    charts = [
        ("Where a step's time goes", "timing_s/*, mean", in_step, "s"),
        ("Peak memory", "perf/peak_memory_gb/*, highest", memory, "GB"),
        ("Between steps", "timing_s/*, mean of those that ran", outside, "s"),
    ]
    return [Chart(title, note, draw_bars(values, unit)) for title, note, values, unit in charts if any(values)]


def _by_phase(run: Run, prefix: str) -> dict[str, list[float]]:
    found = {
        metric: series.finite for metric, series in run.metrics.items() if metric.rpartition("/")[0] + "/" == prefix
    }
    return {metric.removeprefix(prefix): values for metric, values in found.items() if values}


def _differences(runs: list[Run]) -> dict[str, list[str]]:
    keys = dict.fromkeys(key for run in runs for key in run.settings if key not in NAMING_KEYS)
    values = {key: [str(run.settings.get(key, "")) for run in runs] for key in keys}
    return {key: row for key, row in values.items() if len(set(row) - {""}) > 1}
