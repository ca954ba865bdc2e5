"""Writes a torch profiler trace on each of the trainer's ranks, for the steps in `global_profiler.steps`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.workers.profiler import Profiler

log = logging.getLogger("verl_lite")


@contextmanager
def profiled(config: Config, workers: RayWorkerGroup, step: int) -> Iterator[None]:
    settings = config.global_profiler
    if step not in (settings.steps or ()):
        yield
        return
    workers.add_role("profiler", partial(Profiler, config.trainer.device))
    workers.role("profiler", Profiler).start()
    yield
    folder = Path(settings.save_path or Path(config.trainer.default_local_dir, "profile"))
    workers.role("profiler", Profiler).stop(folder, step)
    log.info(f"The traces of step {step} are in {folder}.")
