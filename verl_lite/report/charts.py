"""Draws the report's charts as inline SVG. Titles and legends are the page's."""

import io
import re
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from verl_lite.report.curves import Curve, curve_of
from verl_lite.report.experiments import Experiment
from verl_lite.report.runs import Run

PALETTE = (
    *("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2"),
    *("#a16207", "#1e293b", "#84cc16", "#eab308", "#b91c1c", "#94a3b8"),
)
# With more lines than this, their raw values and their restarts would hide them.
MOST_LINES_IN_DETAIL = 3
MOST_RESTART_LINES = 20
PATH_DATA = re.compile(r'(?<=<path d=")[^"]*')
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "text.usetex": False,
    "font.family": "sans-serif",
    "font.size": 8.5,
    "axes.edgecolor": "#cbd5e1",
    "axes.labelcolor": "#64748b",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "axes.formatter.limits": (-4, 6),
    "grid.color": "#e8edf3",
    "xtick.color": "#64748b",
    "ytick.color": "#64748b",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}


def color_of(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def draw_curve(experiments: Sequence[Experiment], metric: str) -> Markup:
    in_detail = len(experiments) <= MOST_LINES_IN_DETAIL
    # A band must mean one thing on a page, so raw values get none beside seeds.
    shows_raw_values = in_detail and all(len(experiment.runs) == 1 for experiment in experiments)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.0, 2.15))
        axes = figure.add_axes((0.13, 0.11, 0.83, 0.82))
        for index, experiment in enumerate(experiments):
            if seeds := [run.series(metric) for run in experiment.runs if metric in run.metrics]:
                _plot(axes, curve_of(seeds), index, has_band=len(seeds) > 1 or shows_raw_values)
                restarts = {step for run in experiment.runs for step in _restart_steps(run)} if in_detail else set()
                for step in sorted(restarts)[-MOST_RESTART_LINES:]:
                    axes.axvline(step, color=color_of(index), linewidth=0.8, linestyle=":")
        axes.grid(axis="y")
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
        return _svg(figure)


def draw_bars(values_by_run: Sequence[dict[str, float]], unit: str) -> Markup:
    """A group of bars for each name, the largest on top."""
    names = sorted({name for values in values_by_run for name in values})
    names.sort(key=lambda name: fmean(values.get(name, 0) for values in values_by_run))
    thickness = 0.76 / len(values_by_run)
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(6.1, 0.3 + len(names) * (0.08 + 0.16 * len(values_by_run))), layout="constrained")
        axes = figure.add_subplot()
        for index, values in enumerate(values_by_run):
            places = [names.index(name) + 0.38 - thickness * (index + 0.5) for name in values]
            bars = axes.barh(places, list(values.values()), thickness * 0.9, color=color_of(index))
            labels = [f"{format_number(value)} {unit}" for value in values.values()]
            axes.bar_label(bars, labels, padding=4, color="#475569")
        axes.set_yticks(range(len(names)), names, color="#1e293b")
        axes.set_xticks([])
        axes.spines["bottom"].set_visible(False)
        axes.margins(x=0.14, y=0.01)
        return _svg(figure)


def format_number(value: Any) -> str:
    if not isinstance(value, int | float):
        return "none"
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _plot(axes: Axes, curve: Curve, index: int, has_band: bool) -> None:
    """The page's style sheet finds an experiment's marks by their id, to pick them out when its label is hovered."""
    style: dict[str, Any] = {"color": color_of(index), "gid": f"experiment-{index}"}
    if len(broken := curve.not_finite):  # They are marked on the top edge.
        edge = axes.get_xaxis_transform()
        axes.plot(broken, np.ones(len(broken)), "x", markersize=4, transform=edge, clip_on=False, **style)
    if has_band and (curve.low != curve.high).any():
        axes.fill_between(curve.steps, curve.low, curve.high, alpha=0.17, linewidth=0, **style)
    marker, dashes = "o" if len(curve.steps) <= 25 else None, "-" if index < len(PALETTE) else "--"
    axes.plot(curve.steps, curve.mean, linewidth=1.4, linestyle=dashes, marker=marker, markersize=3, **style)


def _restart_steps(run: Run) -> set[int]:
    restarts = [event.get("step") for event in run.events if event.get("kind") in ("restart", "resume")]
    return {step for step in restarts if isinstance(step, int)}


def _svg(figure: Figure) -> Markup:
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    svg = "<svg" + text.getvalue().partition("<svg")[2]
    # Coordinates finer than a hundredth of a point cannot be seen, and would make up much of the page.
    svg = PATH_DATA.sub(lambda data: re.sub(r"(?<=\.\d\d)\d+| ?\n", "", data[0]), svg)
    return Markup(svg)  # matplotlib has escaped every label.
