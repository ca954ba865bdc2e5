"""Reductions over all ranks, and gathers of sharded tensors. With one rank, none of them communicates."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

from verl_lite.config.plan import ceil_div
from verl_lite.devices.meshes import EXPERT, meshes


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def largest_over_ranks(value: float) -> float:
    return _reduce_on_host(value, dist.ReduceOp.MAX)


def mean_over_ranks(value: float) -> float:
    return _reduce_on_host(value, dist.ReduceOp.SUM) / world_size()


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """Sum in place, and return the tensor."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def gather_over_ranks(numbers: Sequence[float]) -> list[list[float]]:
    """Each rank's numbers, by rank."""
    mine = torch.tensor(numbers, dtype=torch.float64)
    if world_size() == 1:
        return [mine.tolist()]
    by_rank = [torch.empty_like(mine) for _ in range(world_size())]
    dist.all_gather(by_rank, mine)
    return [theirs.tolist() for theirs in by_rank]


def _reduce_on_host(value: float, operation: Any) -> float:
    """The tensor stays on the host, so that reading the result waits for no device."""
    tensor = torch.tensor(value, dtype=torch.float64)
    if world_size() > 1:
        dist.all_reduce(tensor, operation)
    return tensor.item()


def local_part(tensor: Tensor) -> Tensor:
    """This rank's shard, or the tensor itself if it is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def shard_group(tensor: Tensor) -> dist.ProcessGroup | None:
    """The ranks whose shards make up this tensor."""
    if not isinstance(tensor, DTensor):
        return None
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1)


def gather_full(tensor: Tensor, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Like `full_tensor()`, but cast before it travels, and through a collective that the watchdog sees."""
    part = local_part(tensor.detach()).to(device).to(dtype)  # The device casts faster than the host.
    gathered = _gather_rows(part, len(tensor), shard_group(tensor))
    of_experts = _mesh_of_experts(tensor)
    if of_experts is None:
        return gathered
    group = of_experts.get_group(EXPERT)
    return _gather_rows(gathered, len(tensor) * group.size(), group)


def with_all_experts(tensor: Tensor) -> Tensor:
    """FSDP knows only of a rank's own experts. This is the same memory, as a shard of the stack of them all."""
    mesh = _mesh_of_experts(tensor)
    if mesh is None:
        return tensor
    shape = torch.Size([len(tensor) * mesh[EXPERT].size(), *tensor.shape[1:]])
    placements = (*[Replicate()] * (mesh.ndim - 2), Shard(0), Shard(0))
    spec = DTensorSpec(mesh, placements, TensorMeta(shape, tensor.stride(), tensor.dtype))
    # `DTensor.from_local` would move an offloaded shard to the mesh's device.
    return DTensor(local_part(tensor.detach()), spec, requires_grad=False)


def _mesh_of_experts(tensor: Tensor) -> DeviceMesh | None:
    return meshes.around_experts(tensor.device_mesh) if isinstance(tensor, DTensor) else None


def _gather_rows(part: Tensor, rows: int, group: dist.ProcessGroup | None) -> Tensor:
    if group is None or group.size() == 1:
        return part
    # The last shards may be short, and a gather needs equal sizes.
    rows_per_rank = ceil_div(rows, group.size())
    padded = part.new_zeros(rows_per_rank, *part.shape[1:])
    padded[: len(part)] = part
    gathered = part.new_empty(group.size(), rows_per_rank, *part.shape[1:])
    dist.all_gather(list(gathered), padded, group=group)
    whole = gathered.flatten(0, 1)
    # A view keeps the padding alive, which for 8 experts on 32 ranks is three times the weight.
    has_little_padding = len(whole) < 1.01 * rows
    return whole[:rows] if has_little_padding else whole[:rows].clone()
