"""FSDP2 over a model's layers, and the few things we do with sharded tensors."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from verl_lite.config.plan import ceil_div
from verl_lite.config.roles import FsdpConfig
from verl_lite.progress import report_progress


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def largest_over_ranks(value: float) -> float:
    return _reduce_on_host(value, dist.ReduceOp.MAX)


def mean_over_ranks(value: float) -> float:
    return _reduce_on_host(value, dist.ReduceOp.SUM) / world_size()


def sum_over_ranks(tensor: Tensor) -> Tensor:
    """In place."""
    if world_size() > 1:
        dist.all_reduce(tensor)
    return tensor


def _reduce_on_host(value: float, operation: Any) -> float:
    """It waits for no device."""
    tensor = torch.tensor(value, dtype=torch.float64)
    if world_size() > 1:
        dist.all_reduce(tensor, operation)
    return tensor.item()


def shard(
    root: nn.Module, layers: list[nn.Module], fsdp: FsdpConfig, device: torch.device, stored: torch.dtype,
    compute: torch.dtype,
) -> None:  # fmt: skip
    """Read one layer at a time and keep this rank's shard of it, so that no rank ever holds the whole model."""
    # A single rank needs FSDP only for its bf16 copy of fp32 weights.
    needed = world_size() > 1 or stored != compute
    policy = MixedPrecisionPolicy(param_dtype=compute, reduce_dtype=torch.float32)
    done: set[int] = set()
    for module in [*layers, root]:
        for parameter in module.parameters():
            if id(parameter) not in done:
                parameter.data = parameter.data.to(device, stored, copy=True)
        if needed:
            reshard = fsdp.reshard_after_forward and module is not root and not keeps_gathered(fsdp)
            fully_shard(
                module, mesh=_mesh(device.type, fsdp.fsdp_size), mp_policy=policy, reshard_after_forward=reshard
            )
        done |= {id(parameter) for parameter in module.parameters()}
        module.register_forward_hook(lambda *_: report_progress())
        report_progress()
    if isinstance(root, FSDPModule) and keeps_gathered(fsdp):
        root.set_reshard_after_backward(False)
    for buffer in root.buffers():
        buffer.data = buffer.data.to(device)


@contextmanager
def only_my_rows(fsdp: FsdpConfig, is_quantized: bool) -> Iterator[None]:
    """For a model that is loaded in the block, and then goes to `shard`.

    transformers stacks experts, and dequantizes, in private memory, where other weights stay maps of the file. As each
    such weight is handed to its module, all but this rank's shard of it becomes pages that nothing has touched.
    """
    shards = fsdp.fsdp_size if 0 < fsdp.fsdp_size < world_size() else world_size()

    def keep_my_rows(module: nn.Module, name: str, stack: Tensor | None) -> None:
        is_loaded = getattr(stack, "_is_hf_initialized", False)
        if shards > 1 and stack is not None and is_loaded and stack.ndim > (1 if is_quantized else 2):
            rows = ceil_div(len(stack), shards)
            mine = slice(start := dist.get_rank() % shards * rows, start + rows)
            pages = mmap.mmap(-1, stack.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
            sparse = torch.frombuffer(pages, dtype=stack.dtype).view(stack.shape)
            sparse[mine] = stack.data[mine]
            stack.data = sparse

    with nn.modules.module.register_module_parameter_registration_hook(keep_my_rows):
        yield


@cache
def _mesh(device_type: str, fsdp_size: int) -> DeviceMesh:
    if not 0 < fsdp_size < world_size():
        return init_device_mesh(device_type, (world_size(),))
    return init_device_mesh(device_type, (world_size() // fsdp_size, fsdp_size), mesh_dim_names=("replica", "shard"))


def keeps_gathered(fsdp: FsdpConfig) -> bool:
    """Whether weights are gathered and cast, and gradients reduced, once for all the micro-batches of a call."""
    return world_size() == 1 if fsdp.keep_gathered is None else fsdp.keep_gathered


def reduce_gradients(root: nn.Module, wanted: bool) -> None:
    """Unless it is wanted, a backward pass only adds to this rank's whole gradients, in fp32."""
    if isinstance(root, FSDPModule):
        root.set_requires_gradient_sync(wanted)


def free_gathered_weights(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _shard_group(tensor: Tensor) -> Any:
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1) if isinstance(tensor, DTensor) else None


def gather_full(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Like `full_tensor()`, but cast before it travels, and through a collective that the watchdog sees."""
    group, part = _shard_group(tensor), local_part(tensor.detach()).to(dtype)
    if group is None or group.size() == 1:
        return part
    rows = ceil_div(len(tensor), group.size())
    padded, gathered = part.new_zeros(rows, *part.shape[1:]), part.new_empty(group.size(), rows, *part.shape[1:])
    padded[: len(part)] = part
    dist.all_gather(list(gathered), padded, group=group)
    return gathered.flatten(0, 1)[: len(tensor)]


def clip_gradients(parameters: list[nn.Parameter], max_norm: float) -> float:
    """Returns the norm before clipping, which is the same on every rank.

    It is summed row by row: on CPU, one norm of 28 million fp32 values is 0.15% low, so a shard's size would matter.
    """
    sharded = [parameter.grad for parameter in parameters if parameter.grad is not None]
    rows = [torch.linalg.vector_norm(local_part(gradient), dim=-1).flatten() for gradient in sharded]
    squares = torch.cat(rows).double().square().sum()
    if (group := _shard_group(sharded[0])) is not None:
        dist.all_reduce(squares, group=group)
    if (norm := squares.sqrt().item()) > max_norm:
        nn.utils.clip_grads_with_norm_(parameters, max_norm, squares.sqrt().float())
    return norm
