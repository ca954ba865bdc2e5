"""Runs a group of workers from one driver, under the watchdog. docs/python-api.md has an example."""

from verl_lite.batch import Batch
from verl_lite.config.schema import WatchdogConfig
from verl_lite.controller.dispatch import Dispatch, register
from verl_lite.controller.worker_dict import WorkerDict
from verl_lite.controller.worker_group import RayWorkerGroup
from verl_lite.utils.progress import report_progress

__all__ = ["Batch", "Dispatch", "RayWorkerGroup", "WatchdogConfig", "WorkerDict", "register", "report_progress"]
