"""Runs a sweep from its checks to its table and report."""

import logging
import os
import sys
from pathlib import Path

from verl_lite.cli.check import Checked
from verl_lite.cli.sweep.checks import describe_sweep, refuse_unless_passed
from verl_lite.cli.sweep.children import STOP_SIGNALS, Children
from verl_lite.cli.sweep.plan import Sweep, SweepRun
from verl_lite.errors import RefusedError, RunFailedError, StoppedError, VerlLiteError
from verl_lite.utils.streams import write_line

log = logging.getLogger("verl_lite")
# With one of these, every run of the sweep would log into the same run of that service.
RUN_ID_VARIABLES = {"wandb": "WANDB_RUN_ID", "mlflow": "MLFLOW_RUN_ID"}


def run_sweep(sweep: Sweep) -> int:
    """Returns 0 only where every run is finished. Raises a `StoppedError` after a stop signal."""
    children, pending = Children(), [run for run in sweep.runs if run.action.trains]
    with children.listening():
        _check(sweep, pending, children)
    with sweep.folder.held([run.folder for run in sweep.runs]):
        write_line(describe_sweep(sweep), sys.stdout)
        statuses = {run.folder: "not started" if run.action.trains else "finished" for run in sweep.runs}
        with children.listening():
            for number, run in enumerate(pending, 1):
                if children.stop_signal:
                    break
                write_line(f"\n== Run {number} of {len(pending)}: {run.name}", sys.stdout)
                sweep.folder.note_launch(run.folder, run.values, run.settings)
                statuses[run.folder] = _status(children.run("train", run.config, _environment(run))[0])
        from verl_lite.cli.sweep.results import write_results  # The charts' libraries take a while to import.

        write_results(sweep, statuses)
    if not (unfinished := sum(status != "finished" for status in statuses.values())):
        return 0
    if children.stop_signal:
        raise StoppedError(children.stop_signal, "Run the same command to go on with the sweep.")
    write_line(f"\n{unfinished} of {sweep.size} runs did not finish. The same command tries them again.", sys.stderr)
    return RunFailedError.exit_code


def _check(sweep: Sweep, pending: list[SweepRun], children: Children) -> None:
    verdicts: list[Checked | str] = []
    if pending:
        log.info(f"Checking {len(pending)} run{'s' * (len(pending) > 1)}.")
        code, verdicts = children.run("check", [run.config for run in pending])
        if children.stop_signal:
            raise StoppedError(children.stop_signal, "No run was started.")
        if code:
            sweep.refuse_bad_runs()
            raise VerlLiteError(f"The pre-flight ended with exit code {code}, so no run was started.")
    refuse_unless_passed(sweep, pending, verdicts)
    for logger, variable in RUN_ID_VARIABLES.items():
        if os.environ.get(variable) and any(logger in run.config.trainer.logger for run in pending):
            log.warning(f"{variable} is not used, because each run of a sweep is a {logger} run of its own.")


def _environment(run: SweepRun) -> dict[str, str]:
    """The variables that name one place for a logger name another for each run."""
    env = {name: value for name, value in os.environ.items() if name not in RUN_ID_VARIABLES.values()}
    if folder := env.get("TENSORBOARD_DIR"):
        env["TENSORBOARD_DIR"] = str(Path(folder, run.name))
    if file := env.get("VERL_FILE_LOGGER_PATH"):
        env["VERL_FILE_LOGGER_PATH"] = str(Path(file).parent / run.name / Path(file).name)
    return env


def _status(exit_code: int) -> str:
    if exit_code - 128 in STOP_SIGNALS or -exit_code in STOP_SIGNALS:
        return "stopped"
    return {0: "finished", RefusedError.exit_code: "refused"}.get(exit_code, "failed")
