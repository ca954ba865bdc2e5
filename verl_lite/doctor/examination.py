"""Runs the checks in order. One that raises is a failure, and the next gets new workers if it took them along."""

import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.controller.dispatch import gathered
from verl_lite.doctor import ranks
from verl_lite.doctor.fast_paths import check_fast_paths
from verl_lite.doctor.results import Result
from verl_lite.doctor.task import save_task, task_config
from verl_lite.doctor.training import check_training, installed_engines
from verl_lite.errors import RunFailedError, StoppedError, VerlLiteError
from verl_lite.models.loading import silence_transformers
from verl_lite.preflight.machine import check_shared_memory
from verl_lite.preflight.workers import check_visible_on_nodes
from verl_lite.workers.group import start_workers

REPORT_IT = "Please report this, with the file below."


class Examination:
    """`folder` is empty, and must be on a file system that all nodes mount. `devices` fills as the workers start."""

    def __init__(self, given: Config, folder: Path) -> None:
        self.devices: list[dict[str, Any]] = []
        self._given = given
        self._folder = folder
        self._workers: RayWorkerGroup | None = None

    def results(self) -> Iterator[Result]:
        try:
            yield from _attempt("Workers", self._set_up)
            if self.devices:
                yield from self._on_workers("Collectives", ranks.check_collectives, ranks.NETWORK_CURE)
                yield from self._on_workers("Speed of the ranks", ranks.check_speed)
                yield from self._on_workers("Fast paths", partial(check_fast_paths, config=self._config))
                yield from self._on_workers("A killed rank", ranks.check_killed_rank)
        finally:
            if self._workers:
                self._workers.close()
        for engine in installed_engines() if self.devices else ():
            train = partial(self._train, engine)
            yield from _attempt(f"Training with the {engine} rollout", train)

    def _set_up(self) -> Iterator[Result]:
        silence_transformers()
        save_task(self._folder)
        self._config = task_config(self._given, self._folder)
        check_shared_memory(self._config)
        workers = self._running_workers()
        Path(self._config.trainer.default_local_dir).mkdir()
        check_visible_on_nodes(self._config, workers)
        self.devices = gathered(workers.role("rank", ranks.Rank).describe())
        yield ranks.check_devices(self.devices)

    def _on_workers(
        self, name: str, check: Callable[[RayWorkerGroup], Iterable[Result]], cure: str = REPORT_IT
    ) -> Iterator[Result]:
        return _attempt(name, lambda: check(self._running_workers()), cure)

    def _train(self, engine: str) -> Iterator[Result]:
        yield check_training(self._config, engine)

    def _running_workers(self) -> RayWorkerGroup:
        if self._workers is None or self._workers.closed:
            if self._workers:
                self._workers.close()
            self._workers = start_workers(self._config)
            self._workers.add_role("rank", partial(ranks.Rank, self._config.trainer.device))
        return self._workers


def _attempt(name: str, check: Callable[[], Iterable[Result]], cure: str = REPORT_IT) -> Iterator[Result]:
    """Our own refusals already say what to do."""
    try:
        yield from check()
    except StoppedError:
        raise
    except RunFailedError as error:
        yield Result(name, "fail", str(replace(error.failure, stacks={})), cure, details=str(error))
    except VerlLiteError as error:
        yield Result(name, "fail", str(error))
    except Exception as error:
        yield Result(name, "fail", repr(error), cure, details=traceback.format_exc())
