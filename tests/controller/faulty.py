"""A user's role that can be told to misbehave on one rank."""

import ctypes
import os
import signal
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

from verl_lite.controller import Batch, Dispatch, register, report_progress


def reduce(size=4):
    dist.all_reduce(torch.ones(size))


def spin():
    while True:
        pass


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(600)


def fail():
    raise ValueError("planted")


FAULTS = {
    "raise": fail,
    "sys.exit": lambda: sys.exit(7),
    "os._exit": lambda: os._exit(7),
    "SIGKILL": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "SIGSEGV": lambda: ctypes.string_at(0),
    "SIGBUS": lambda: signal.raise_signal(signal.SIGBUS),
    "SIGABRT": os.abort,
    "SIGSTOP": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "another collective": lambda: dist.barrier(),
    "another size": lambda: reduce(4000),
    "skipped": lambda: None,
    "sleep": lambda: time.sleep(600),
    "spin": spin,
    "hold the GIL": hold_the_gil,
}


class Faulty:
    def __init__(self, fault_at_start=None):
        self.rank = dist.get_rank()
        if fault_at_start:
            self.work(fault_at_start)

    @register()
    def work(self, fault, note_time_in=None):
        """Rank 1 has the fault in place of the second collective."""
        reduce()
        if self.rank != 1:
            return reduce()
        if note_time_in:
            note_time_in.write_text(str(time.time()))
        FAULTS[fault]()

    @register()
    def cross_groups(self):
        groups = [dist.new_group([0, 1]), dist.new_group([0, 1])]
        dist.all_reduce(torch.ones(1), group=groups[self.rank])

    @register()
    def extra_broadcast(self):
        """The sender does not wait, so every rank returns."""
        if self.rank == 0:
            self.pending = dist.broadcast(torch.ones(1), 0, async_op=True)

    @register()
    def uneven(self, seconds):
        time.sleep(seconds[self.rank])
        total = torch.tensor(self.rank + 1.0)
        dist.all_reduce(total)
        return total.item()

    @register()
    def long_and_healthy(self, seconds):
        for _ in range(int(seconds * 10) * self.rank):
            time.sleep(0.1)
            report_progress()
        reduce()
        return self.rank

    @register(Dispatch.DATA_PARALLEL)
    def double(self, batch):
        return Batch({"x": batch["x"] * 2, "rank": np.full(len(batch), self.rank)})

    @register(Dispatch.RANK_ZERO)
    def environment(self):
        return os.environ["RANK"], os.environ["WORLD_SIZE"]
