import os

import pytest
import ray
import torch

from verl_lite.controller import RayWorkerGroup, cluster


@pytest.fixture(scope="module")
def two_gpus():
    """Where there is one card, Ray hands it out twice. Each rank claims a host of its own, or NCCL would refuse."""
    if torch.cuda.device_count() > 1:
        yield
        return
    card = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    start_ray, spawn, properties = ray.init, RayWorkerGroup._spawn, torch.cuda.get_device_properties

    def spawn_as_another_host(group, rank, node, probe, device, env):
        sockets = {"NCCL_HOSTID": f"{group.name}-{rank}", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1"}
        return spawn(group, rank, node, probe, device, {**env, **sockets})

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", f"{card},{card}")
        patch.setattr(ray, "init", lambda *args, **kwargs: start_ray(*args, **kwargs, num_gpus=2))
        cluster.disconnect()
        cluster.connect()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RayWorkerGroup, "_spawn", spawn_as_another_host)
        patch.setattr(torch.cuda, "device_count", lambda: 2)
        patch.setattr(torch.cuda, "get_device_properties", lambda _=None: properties(0))
        yield
