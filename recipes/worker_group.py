"""A worker group of your own under the watchdog. With --hang, one rank skips a collective."""

import sys

import numpy as np
import torch
import torch.distributed as dist

from verl_lite import WorkerError
from verl_lite.controller import Batch, Dispatch, RayWorkerGroup, register


class Normaliser:
    @register(Dispatch.DATA_PARALLEL)
    def shares(self, batch: Batch, hang: bool) -> Batch:
        total = torch.tensor(batch["x"].sum())
        if not (hang and dist.get_rank() == 1):
            dist.all_reduce(total)
        return Batch({"share": batch["x"] / total.item()})


if __name__ == "__main__":
    try:
        with RayWorkerGroup({"normaliser": Normaliser}, workers_per_node=2) as workers:
            print(workers["normaliser"].shares(Batch({"x": np.arange(5.0)}), "--hang" in sys.argv)["share"])
    except WorkerError as error:
        print(error, file=sys.stderr)
        sys.exit(error.exit_code)
