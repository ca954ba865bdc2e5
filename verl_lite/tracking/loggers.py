"""Feeds the backends, each on its own thread, so that one that fails or stalls never holds training up."""

import logging
import os
import queue
import threading
import time
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from verl_lite.config.schema import Config
from verl_lite.config.secrets import remember_secrets
from verl_lite.errors import ConfigError
from verl_lite.tracking.backends import (
    Backend,
    FileBackend,
    MlflowBackend,
    Outcome,
    Sample,
    TensorBoardBackend,
    WandbBackend,
)
from verl_lite.utils.progress import report_progress
from verl_lite.utils.redaction import one_line, redact_values

BACKENDS: dict[str, Callable[[Config, Path], Backend]] = {
    "file": FileBackend,
    "tensorboard": TensorBoardBackend,
    "wandb": WandbBackend,
    "mlflow": MlflowBackend,
}
PATIENCE_S = 30.0  # For all backends to start, and again to finish.
WANDB_FORBIDS = "/\\#?%:"
WANDB_LONGEST_PROJECT = 128

logger = logging.getLogger("verl_lite")


def check_loggers(config: Config) -> None:
    """Refuse a logger whose package is missing, or that would refuse the run's names, without importing any."""
    packages = {"tensorboard": ["tensorboard"], "wandb": ["wandb"], "mlflow": ["mlflow"]}
    if (os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:").startswith("sqlite:"):
        packages["mlflow"] += ["sqlalchemy", "alembic"]
    extras = []
    missing = []
    for name in dict.fromkeys(config.trainer.logger):
        absent = [package for package in packages.get(name, []) if find_spec(package) is None]
        if absent:
            extras.append(name)
            missing += absent
    if missing:
        raise ConfigError(
            f"trainer.logger needs packages that are not installed: {', '.join(missing)}.\n"
            f'Run `pip install ".[{",".join(extras)}]"`, or set trainer.logger=[console].'
        )
    if "wandb" in config.trainer.logger:
        _check_wandb_project(one_line(config.trainer.project_name))


def _check_wandb_project(name: str) -> None:
    allowed = "".join("-" if character in WANDB_FORBIDS else character for character in name)[:WANDB_LONGEST_PROJECT]
    if allowed != name:
        raise ConfigError(
            f"wandb refuses trainer.project_name={name}. A project's name has at most {WANDB_LONGEST_PROJECT} "
            f"characters, and none of {' '.join(WANDB_FORBIDS)}\n    trainer.project_name='{allowed}'"
        )


class Loggers:
    """Every backend in `trainer.logger` but the console. No method raises for a backend's failure."""

    def __init__(self, config: Config, run_dir: Path) -> None:
        remember_secrets(config)
        names = [name for name in dict.fromkeys(config.trainer.logger) if name in BACKENDS]
        self._feeders = [_Feeder(name, config, run_dir.absolute()) for name in names]
        self._wait_for(lambda feeder: feeder.started, "has not started; it will catch up if it does")

    def rewind(self, step: int) -> None:
        """Training goes on at this step, so what an earlier attempt logged from there on no longer counts."""
        for feeder in self._feeders:
            feeder.jobs.put(lambda backend: backend.rewind(step))

    def log(self, step: int, metrics: dict[str, float]) -> None:
        values = {one_line(name): float(value) for name, value in metrics.items() if value is not None}
        for feeder in self._feeders:
            feeder.jobs.put(lambda backend: backend.log(step, values))

    def log_generations(self, step: int, samples: list[Sample]) -> None:
        """Each sample has the keys `input`, `output` and `score`."""
        copies = redact_values(samples)
        if not copies:
            return
        for feeder in self._feeders:
            feeder.jobs.put(lambda backend: backend.log_generations(step, copies))

    def close(self, outcome: Outcome = "finished") -> None:
        for feeder in self._feeders:
            feeder.jobs.put(lambda backend: backend.close(outcome))
            feeder.jobs.put(None)
        self._wait_for(lambda feeder: feeder.finished, "has not finished and may lack the last steps")
        self._feeders = []

    def _wait_for(self, event_of: Callable[["_Feeder"], threading.Event], otherwise: str) -> None:
        deadline = time.monotonic() + PATIENCE_S
        for feeder in self._feeders:
            while not event_of(feeder).wait(0.1) and time.monotonic() < deadline:
                report_progress()  # A logger that hangs only warns.
            if not event_of(feeder).is_set():
                logger.warning("After %g s, the %s logger %s.", PATIENCE_S, feeder.name, otherwise)


class _Feeder:
    def __init__(self, name: str, config: Config, run_dir: Path) -> None:
        self.name = name
        self.jobs: queue.SimpleQueue[Callable[[Backend], None] | None] = queue.SimpleQueue()
        self.started = threading.Event()
        self.finished = threading.Event()
        self._warned = False
        threading.Thread(target=self._feed, args=(config, run_dir), name=f"{name}-logger", daemon=True).start()

    def _feed(self, config: Config, run_dir: Path) -> None:
        backend = None
        try:
            run_dir.mkdir(parents=True, exist_ok=True)
            backend = BACKENDS[self.name](config, run_dir)
        except Exception as error:
            self._warn_once("could not start", error)
        self.started.set()
        for job in iter(self.jobs.get, None):
            self._attempt(job, backend)
        self.finished.set()

    def _attempt(self, job: Callable[[Backend], None], backend: Backend | None) -> None:
        """Later steps are still tried after a failure, because servers come back."""
        try:
            if backend is not None:
                job(backend)
        except Exception as error:
            self._warn_once("failed", error)

    def _warn_once(self, what: str, error: Exception) -> None:
        if not self._warned:
            cause = f"{type(error).__name__}: {error}"
            logger.warning(
                "The %s logger %s (%s). Training goes on; metrics.jsonl has every step.", self.name, what, cause
            )
        self._warned = True
