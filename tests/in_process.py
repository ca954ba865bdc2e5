"""One rank in the tests' own process: the real roles and dispatch, without Ray and its watchdog."""

import os
import pickle
import socket
import threading
import traceback
from contextlib import nullcontext

import torch.distributed as dist
from ray import cloudpickle

from verl_lite.controller import RayWorkerGroup
from verl_lite.controller.dispatch import scatter
from verl_lite.controller.worker_dict import WorkerDict
from verl_lite.errors import Failure, WorkerError
from verl_lite.utils.progress import report_progress
from verl_lite.workers.process import prepare_process


def sent(value):
    """What the other side of a call would get. Neither side can then change what the other holds."""
    return pickle.loads(cloudpickle.dumps(value))


class InProcessWorker(WorkerDict):
    def __init__(self):
        self.address = "127.0.0.1"
        self.rank = 0
        self.world_size = 1
        self._roles = {}
        WorkerDict._current = self

    def run(self, role, method, args, kwargs):
        if role is None:
            return getattr(self, method)(*args, **kwargs)
        return getattr(self[role], method)(*args, **kwargs)


class InProcessGroup(RayWorkerGroup):
    closed = False

    def __init__(self, config):
        assert config.actor_rollout_ref.model.external_lib != "tests.planted", "A fault needs on_ray=True"
        if not dist.is_initialized():
            dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        prepare_process("cpu", config.actor_rollout_ref.model.external_lib)
        self.world_size = 1
        self.name = None
        self.step = None
        self._failure = None
        self._methods = {}
        self._replicas = {}
        self._worker = InProcessWorker()
        self._worker._roles[None] = None  # With no role yet, a worker would freeze the heap of this process.
        self._one_call_at_a_time = threading.Lock()

    def close(self):
        self._worker._roles.clear()

    def describe_workers(self):
        return [{"rank": 0, "host": socket.gethostname(), "pid": os.getpid()}]

    def undisturbed(self):
        return nullcontext()

    def fail(self, error):
        self._describe(error.failure)
        self._failure = self._failure or error

    def raise_if_failed(self):
        if self._failure:
            raise self._failure

    def _call(self, role, method, spec, args, kwargs, label):
        split = scatter(spec.dispatch, args, 1, 1)
        try:
            with self._one_call_at_a_time:
                result = self._worker.run(role, method, sent(split.shares[0]), sent(kwargs))
        except Exception as error:
            raise WorkerError(Failure("raised", traceback.format_exc(), method=label, rank=0)) from error
        report_progress()
        return split.gather([sent(result)])
