"""Traces what one rank does during a step."""

import os
from itertools import count
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

from verl_lite.controller import WorkerDict, register


class Profiler:
    def __init__(self, device: str) -> None:
        self._activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * (device == "cuda")]

    @register()
    def start(self) -> None:
        self._profile = profile(activities=self._activities, record_shapes=True)
        self._profile.start()

    @register(slow=True)
    def stop(self, folder: Path, step: int) -> None:
        """An earlier trace of the same step stays."""
        if ProfilerActivity.CUDA in self._activities:
            torch.cuda.synchronize()
        self._profile.stop()
        folder.mkdir(parents=True, exist_ok=True)
        stem = f"step_{step}_rank_{WorkerDict.current().rank}"
        paths = (folder / f"{stem}{f'.{number}' if number else ''}.json" for number in count())
        self._profile.export_chrome_trace(str(next(path for path in paths if not os.path.lexists(path))))
        del self._profile
