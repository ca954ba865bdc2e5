"""What the commands share: config arguments, messages and exit codes."""

import argparse
import logging
import signal
import sys
import traceback
from collections.abc import Callable, Sequence

from verl_lite.config.loading import load_config
from verl_lite.config.schema import Config
from verl_lite.config.secrets import masked_line
from verl_lite.errors import RefusedError, StoppedError, VerlLiteError
from verl_lite.utils.redaction import one_line
from verl_lite.utils.streams import write_line


def add_config_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config-name", "-cn", default="ppo_trainer", help="a preset, or a file in --config-path")
    parser.add_argument("--config-path", "-cp", "--config-dir", "-cd", help="the folder of your own config file")
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides; see docs/config.md")


def parse(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> argparse.Namespace:
    """Overrides may stand before, between and after the options."""
    arguments, rest = parser.parse_known_args(argv)
    if not rest:
        return arguments
    has_unknown_option = any(word.startswith("-") for word in rest)
    if has_unknown_option or not hasattr(arguments, "overrides"):
        parser.error(one_line(f"unrecognized arguments: {masked_line(' '.join(rest))}"))
    arguments.overrides += rest
    return arguments


def config_from(arguments: argparse.Namespace) -> Config:
    return load_config(arguments.overrides, arguments.config_name, arguments.config_path)


def exit_code_of(command: Callable[[], int | None]) -> int:
    """Run a command. An error of ours is printed last, with no traceback."""
    log = logging.getLogger("verl_lite")
    handler = _StderrHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        return command() or 0
    except KeyboardInterrupt:
        error: VerlLiteError = StoppedError(signal.SIGINT)
    except VerlLiteError as raised:
        error = raised
    except Exception:  # Python would print it as it is, with any secret or escape code in it.
        error = VerlLiteError(traceback.format_exc().rstrip())
    finally:
        log.removeHandler(handler)
    sys.stdout.flush()
    print(report_of(error), file=sys.stderr, flush=True)
    return error.exit_code


def report_of(error: VerlLiteError) -> str:
    return f"Refused: {error}" if isinstance(error, RefusedError) else f"\n{error}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        write_line(prefix + record.getMessage(), sys.stderr)
