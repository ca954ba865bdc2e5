"""Ends a sweep with its table, on the terminal and as a file, and its report."""

import csv
import io
import sys
from pathlib import Path
from typing import Any

from verl_lite.cli.sweep.plan import Sweep
from verl_lite.config.short_keys import short_keys
from verl_lite.report.charts import format_number
from verl_lite.report.metrics import REWARD, validation_metrics
from verl_lite.report.page import write_page
from verl_lite.report.runs import Run, read_runs
from verl_lite.utils.streams import write_line

MOST_PRINTED_VALIDATIONS = 3
WIDEST_VALUE = 40


def write_results(sweep: Sweep, statuses: dict[Path, str]) -> None:
    recorded = read_runs([sweep.folder.path])
    by_folder, validation = {run.folder: run for run in recorded}, validation_metrics(recorded)
    rows = []
    for run in sweep.runs:
        status = statuses[run.folder]
        # Until a run has started again, its folder holds the results of another config.
        is_current = status == "finished" or _holds_this_config(sweep, run.folder, run.settings)
        figures = _figures(by_folder.get(run.folder) if is_current else None, [REWARD, *validation])
        rows.append({"run": run.name, **run.values, "status": status, **figures})
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    columns = [name for name in rows[0] if name not in validation[MOST_PRINTED_VALIDATIONS:]]
    write_line("\n" + _aligned(rows, columns, short_keys(sweep.runs[0].values)), sys.stdout)
    write_line(f"\nTable:  {sweep.folder.write_table(text.getvalue())}", sys.stdout)
    if recorded:
        write_line(f"Report: {write_page(sweep.folder.path, recorded)}", sys.stdout)


def _holds_this_config(sweep: Sweep, folder: Path, settings: dict[str, str]) -> bool:
    launch = sweep.folder.launch_behind(folder)
    return launch is not None and launch.settings == settings


def _figures(run: Run | None, metrics: list[str]) -> dict[str, Any]:
    """The last value of each metric, or None where the run has none."""
    if run is None:
        return dict.fromkeys(["steps", *metrics])
    return {"steps": run.last_step} | {metric: run.series(metric).last for metric in metrics}


def _aligned(rows: list[dict[str, Any]], columns: list[str], short: dict[str, str]) -> str:
    def cell(row: dict[str, Any], column: str) -> str:
        value = row[column]
        if column in short and len(value) > WIDEST_VALUE:
            return f"...{value[3 - WIDEST_VALUE :]}"
        return "-" if value is None else format_number(value) if isinstance(value, float) else str(value)

    lines = [[short.get(column, column) for column in columns], *([cell(row, one) for one in columns] for row in rows)]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
