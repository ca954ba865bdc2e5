"""A user's role that can be told to misbehave on one rank."""

import ctypes
import os
import signal
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist

from verl_lite.controller import Batch, Dispatch, register, report_progress
from verl_lite.controller.watchdog import device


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
    def in_another_thread(self, fault):
        (thread := threading.Thread(target=self.work, args=(fault,))).start()
        thread.join()

    @register()
    def in_the_background(self, seconds):
        """Rank 1's thread joins the collective long after both calls have returned."""
        group = dist.new_group()
        self.summed = torch.ones(1)
        self.thread = threading.Timer(seconds * self.rank, dist.all_reduce, [self.summed], {"group": group})
        self.thread.start()
        time.sleep(0.5)

    @register()
    def background_result(self):
        self.thread.join()
        return self.summed.item()

    @register()
    def in_backward(self, device="cpu"):
        """Rank 1's backward pass leaves out a collective."""
        leaf = torch.ones(4, device=device, requires_grad=True)
        leaf.register_hook(lambda gradient: None if self.rank == 1 else dist.all_reduce(gradient))
        (leaf * 2).sum().backward()
        leaf.grad.sum().item()

    @register()
    def behind_its_host(self):
        """Stand-in events say that rank 1's device never reached the collectives that its host has issued."""
        device.mark_stream = lambda _: SimpleNamespace(query=lambda: self.rank == 0)
        for _ in range(1 + 3 * self.rank):
            dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(600)

    @register()
    def settings(self, *variables):
        subgroup = dist.new_group()._get_backend(torch.device("cpu"))
        facts = {"timeout": subgroup.options._timeout, "backward threads": torch.autograd.is_multithreading_enabled()}
        return facts | {name: os.environ.get(name) for name in variables}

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
