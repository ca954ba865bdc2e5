"""Draws the report's charts as inline SVG. Titles and legends are the page's."""

import io
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import matplotlib
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from verl_lite.report.runs import Run, Series

PALETTE = ("#2563eb", "#ea580c", "#059669", "#9333ea", "#db2777", "#0891b2", "#a16207", "#475569")
SMOOTH_FROM_POINTS = 60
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


def color_of(run_index: int) -> str:
    return PALETTE[run_index % len(PALETTE)]


def draw_curve(runs: Sequence[Run], metric: str) -> Markup:
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(4.0, 2.15))
        axes = figure.add_axes((0.13, 0.11, 0.84, 0.82))
        for index, run in enumerate(runs):
            if run.series(metric).finite:
                _plot(axes, run.series(metric), color_of(index))
                for step in _restart_steps(run):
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


def _plot(axes: Axes, series: Series, color: str) -> None:
    steps, values = np.array(series.steps), np.array(series.values, dtype=float)
    finite = np.isfinite(values)
    # Steps whose value was not finite are marked on the top edge.
    edge = axes.get_xaxis_transform()
    axes.plot(steps[~finite], np.ones((~finite).sum()), "x", color=color, markersize=4, transform=edge, clip_on=False)
    steps, values = steps[finite], values[finite]
    if len(values) >= SMOOTH_FROM_POINTS:
        axes.plot(steps, values, color=color, linewidth=0.7, alpha=0.25)
        window = np.ones(len(values) // 20 | 1)
        values = np.convolve(values, window, "same") / np.convolve(np.ones(len(values)), window, "same")
    axes.plot(steps, values, color=color, linewidth=1.6, marker="o" if len(values) <= 25 else None, markersize=3)


def _restart_steps(run: Run) -> set[int]:
    restarts = [event.get("step") for event in run.events if event.get("kind") in ("restart", "resume")]
    return {step for step in restarts if isinstance(step, int)}


def _svg(figure: Figure) -> Markup:
    text = io.StringIO()
    figure.savefig(text, format="svg", transparent=True, metadata=dict.fromkeys(["Creator", "Date", "Format", "Type"]))
    return Markup("<svg" + text.getvalue().partition("<svg")[2])  # matplotlib has escaped every label.
