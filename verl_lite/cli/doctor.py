"""The command line of `verl-lite doctor`."""

import argparse
import logging
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from verl_lite.cli.common import add_config_arguments
from verl_lite.config.loading import load_config
from verl_lite.config.schema import Config
from verl_lite.errors import ConfigError, RunFailedError
from verl_lite.utils.heavy_imports import heavy_imports
from verl_lite.utils.streams import write_line

# The doctor trains on a task of its own, so the rules between the user's batch sizes do not apply.
NO_TASK = ("trainer.val_only=true", "data.train_files=[]")


def add_doctor_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, help="the file for a bug report; by default doctor-TIME.json, here")
    add_config_arguments(parser)


def doctors_config(arguments: argparse.Namespace) -> Config:
    return load_config([*arguments.overrides, *NO_TASK], arguments.config_name, arguments.config_path)


def doctor(arguments: argparse.Namespace) -> int:
    config = doctors_config(arguments)
    out = (arguments.out or Path(time.strftime("doctor-%Y%m%d-%H%M%S.json"))).expanduser().absolute()
    try:
        out.touch(exist_ok=False)
    except OSError as error:
        raise ConfigError(f"Cannot write {out}: {error.strerror}. Choose another file with --out.") from None
    with heavy_imports():
        from verl_lite.controller import cluster
        from verl_lite.doctor.bug_report import bug_report
        from verl_lite.doctor.examination import Examination
        from verl_lite.doctor.results import summary

    results = []
    # Beside the file, because the other nodes of a cluster do not see this one's temporary folder.
    scratch = tempfile.TemporaryDirectory(prefix=".doctor-", dir=out.parent, ignore_cleanup_errors=True)
    with scratch as folder, cluster.left_as_found(), _log_kept() as log:
        examination = Examination(config, Path(folder))
        try:
            for result in examination.results():
                results.append(result)
                write_line(str(result), sys.stdout)
        finally:
            out.write_text(bug_report(config, examination.devices, results, log))
    write_line(f"\n{summary(results)}. For a bug report, attach {out}", sys.stdout)
    return RunFailedError.exit_code if any(result.status == "fail" for result in results) else 0


@contextmanager
def _log_kept() -> Iterator[list[str]]:
    """The log goes to the file, so that the table stays whole."""
    logger = logging.getLogger("verl_lite")
    keeper = _Keeper()
    handlers = logger.handlers
    logger.handlers = [keeper]
    try:
        yield keeper.lines
    finally:
        logger.handlers = handlers


class _Keeper(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.lines.append(record.getMessage())
