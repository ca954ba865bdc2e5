"""The command line of `python -m verl_lite.main_ppo`."""

import argparse
import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack

from verl_lite.cli.common import add_config_arguments, config_from, exit_code_of, parse, report_of
from verl_lite.config.fields import References
from verl_lite.config.loading import as_yaml
from verl_lite.config.references import unresolved
from verl_lite.config.schema import Config
from verl_lite.config.secrets import masked
from verl_lite.errors import RunFailedError
from verl_lite.utils.heavy_imports import heavy_imports
from verl_lite.utils.streams import forgive_lost_output

# How long a failed run may take to shut down and report. After a stall or a lost node, waiting seldom helps.
SHUTDOWN_LIMIT_S = 10
HUNG_SHUTDOWN_LIMIT_S = 1.5


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m verl_lite.main_ppo", description="Train with PPO, GRPO or their kin.")
    add_config_arguments(parser)
    parser.add_argument("--multirun", "-m", action="store_true", help="run each combination of KEY=A,B in turn")
    parser.add_argument("--cfg", "-c", choices=["job"], help="print the config and stop")
    parser.add_argument(
        "--resolve", action="store_true", help="with --cfg: also fill in ${oc.env:...}, but for secrets"
    )
    arguments = parse(parser, argv)
    forgive_lost_output()
    with ExitStack() as until_reported:
        return exit_code_of(lambda: _launch(arguments, until_reported))


def _launch(arguments: argparse.Namespace, until_reported: ExitStack) -> int | None:
    if arguments.multirun:
        return _launch_sweep(arguments)
    config = config_from(arguments)
    if arguments.cfg:
        print(config_text(config, arguments.resolve), end="")
    else:
        train(config, until_reported)
    return None


def _launch_sweep(arguments: argparse.Namespace) -> int | None:
    from verl_lite.cli.sweep import plan_sweep, run_sweep

    sweep = plan_sweep(arguments.overrides, arguments.config_name, arguments.config_path)
    if not arguments.cfg:
        return run_sweep(sweep)
    sweep.refuse_bad_runs()
    for run in sweep.runs:
        print(f"--- # {run.name}\n{config_text(run.config, arguments.resolve)}", end="")
    return None


def config_text(config: Config, resolve: bool) -> str:
    if resolve:
        config = config.with_references(References())
    return as_yaml(masked(unresolved(config)))


def train(config: Config, until_reported: ExitStack) -> None:
    """Train in this process. The caller closes `until_reported` once it has printed any error."""
    with heavy_imports():
        from verl_lite.cli.trainers import trainer_for
        from verl_lite.controller import cluster
        from verl_lite.controller.watchdog.driver import DriverWatch

    DriverWatch.may_exit = True
    until_reported.callback(setattr, DriverWatch, "may_exit", False)
    with cluster.left_as_found():  # Whatever Ray still has to say comes before the cause of a failure.
        try:
            trainer_for(config)(config).fit()
        except RunFailedError as error:
            # A lost head, or a stdout that nobody reads, can hold up both Ray's shutdown and the report.
            is_hung = error.failure.kind in ("stalled", "node_lost")
            limit_s = HUNG_SHUTDOWN_LIMIT_S if is_hung else SHUTDOWN_LIMIT_S
            deadline = threading.Timer(limit_s, _exit_now, [error])
            until_reported.callback(deadline.cancel)
            deadline.start()
            raise


def _exit_now(error: RunFailedError) -> None:
    report = f"{report_of(error)}\n".encode(errors="replace")
    # The write is in a thread because stderr may be a pipe that is full.
    writer = threading.Thread(target=os.write, args=(2, report))
    writer.start()
    writer.join(0.2)
    os._exit(error.exit_code)
