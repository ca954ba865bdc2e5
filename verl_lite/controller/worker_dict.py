"""The process on each device. It holds that rank's part of every role."""

import inspect
import logging
import os
import socket
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

import ray
from ray import cloudpickle

from verl_lite.controller import network
from verl_lite.controller.dispatch import MethodSpec, registered_methods
from verl_lite.controller.watchdog.board import Board
from verl_lite.controller.watchdog.observations import Raised, Reply
from verl_lite.controller.watchdog.recorder import CollectiveRecorder
from verl_lite.utils.heavy_imports import heavy_imports

# The watchdog ends a hang, with a report. torch's own timeout must not get there first.
COLLECTIVE_TIMEOUT = timedelta(days=1)


class WorkerDict:
    """Inside a worker, `WorkerDict.current()` gives `rank`, `world_size`, and the roles built so far by name."""

    _current: ClassVar["WorkerDict | None"] = None

    def __init__(self, watch_dir: str, address: str, forwarded: dict[str, str]) -> None:
        """The driver's variables come this way because Ray shows a runtime environment on command lines."""
        network.adopt_variables(forwarded, address)
        gpus = ray.get_gpu_ids()
        if gpus:  # Ray does this too, unless RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES is set.
            os.environ["CUDA_VISIBLE_DEVICES"] = str(gpus[0])
        self.address = address
        self.rank = int(os.environ["RANK"])
        self.world_size = int(os.environ["WORLD_SIZE"])
        self._recorder = CollectiveRecorder(Board(Path(watch_dir), self.rank))
        self._watch_dir = watch_dir
        self._roles: dict[str, Any] = {}
        self._listener: socket.socket | None = None
        self._warnings = _Warnings(logging.WARNING)
        logging.getLogger("verl_lite").addHandler(self._warnings)
        WorkerDict._current = self

    @classmethod
    def current(cls) -> "WorkerDict":
        if cls._current is None:
            raise RuntimeError("WorkerDict.current() works only inside a worker")
        return cls._current

    def __getitem__(self, role: str) -> Any:
        return self._roles[role]

    def execute(self, role: str | None, method: str, arguments: tuple[tuple[Any, ...], dict[str, Any]]) -> Reply:
        """An error is returned, with its time, so that the driver can tell the first cause from its echoes."""
        args, kwargs = arguments
        try:
            target = self if role is None else self._roles[role]
            value = getattr(target, method)(*args, **kwargs)
        except BaseException as error:
            summary = "".join(traceback.format_exception_only(error)).strip()
            frames = error.__traceback__.tb_next if error.__traceback__ else None  # This method's frame is left out.
            trace = "".join(traceback.format_exception(type(error), error, frames))
            raised = Raised.now(summary, trace)
            return Reply(raised=raised, collectives=self._recorder.log(), warnings=self._warnings.take())
        return Reply(value=value, collectives=self._recorder.log(), warnings=self._warnings.take())

    def prepare(self, device: str, pickled_set_up: bytes) -> network.Endpoint:
        """The slow part of the start-up, so that the network's part can have a short limit."""
        with heavy_imports():
            import torch

            self._recorder.install()  # What the set-up imports must find the recorded collectives.
            set_up: Callable[[], None] | None = cloudpickle.loads(pickled_set_up)
        if set_up:
            set_up()
        if device == "cuda":
            torch.cuda.set_device(0)  # Each worker sees one GPU.
        return network.endpoint(socket.gethostname(), self.address)

    def open_rendezvous(self, address: str) -> int:
        self._listener = network.listen_on(address)
        return int(self._listener.getsockname()[1])

    def join_process_group(self, device: str, rendezvous: tuple[str, int] | None) -> None:
        """On one node there is no rendezvous address: the ranks meet through a file, and open no port for it."""
        import torch
        import torch.distributed as dist

        if rendezvous is None:
            store: dist.Store = dist.FileStore(f"{self._watch_dir}/rendezvous", self.world_size)
        else:
            host, port = rendezvous
            is_master = self.rank == 0
            listener = self._listener.detach() if self._listener else None
            store = dist.TCPStore(host, port, self.world_size, is_master, COLLECTIVE_TIMEOUT, master_listen_fd=listener)
        store.set_timeout(COLLECTIVE_TIMEOUT)
        backend = "cpu:gloo,cuda:nccl" if device == "cuda" else "gloo"
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.world_size, timeout=COLLECTIVE_TIMEOUT
        )
        # A group that is made later with no timeout of its own, as FSDP's and Ulysses' are, takes these.
        dist.distributed_c10d.default_pg_timeout = COLLECTIVE_TIMEOUT
        dist.distributed_c10d.default_pg_nccl_timeout = COLLECTIVE_TIMEOUT

        all_reduce = inspect.unwrap(dist.all_reduce)  # Reports count a user's collectives from 1.
        for place in dict.fromkeys(["cpu", device]):  # NCCL connects only at its first collective.
            total = torch.ones(1, device=place)
            all_reduce(total)
            if total.item() != self.world_size:
                raise RuntimeError(f"An all-reduce of ones on {place} gave {total.item()} for {self.world_size} ranks")
        self._recorder.follow_the_device()

    def build(self, role: str, pickled_factory: bytes) -> dict[str, MethodSpec]:
        """The factory is unpickled here so that its imports are watched, and find the recorded collectives."""
        with nullcontext() if self._roles else heavy_imports():
            factory: Callable[[], Any] = cloudpickle.loads(pickled_factory)
        self._roles[role] = factory()
        return registered_methods(self._roles[role])


class _Warnings(logging.Handler):
    """A worker's warnings travel with its next reply, so that the driver can give each once for all ranks."""

    messages: tuple[str, ...] = ()

    def emit(self, record: logging.LogRecord) -> None:
        self.messages += (record.getMessage(),)

    def take(self) -> tuple[str, ...]:
        messages = self.messages
        self.messages = ()
        return messages
