"""FSDP2 over a model's layers, and the few things we do with sharded tensors."""

from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

from verl_lite.config.plan import ceil_div
from verl_lite.config.roles import FsdpConfig
from verl_lite.progress import report_progress


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def largest_over_ranks(value: float) -> float:
    """On the host, so that it waits for no device."""
    tensor = torch.tensor(value, dtype=torch.float64)
    if world_size() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.item()


def layers_of(model: Any) -> list[nn.Module]:
    kinds = set(model._no_split_modules or ())
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    return [layer for layers in lists for layer in layers if type(layer).__name__ in kinds]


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
            reshard = fsdp.reshard_after_forward and module is not root
            fully_shard(
                module, mesh=_mesh(device.type, fsdp.fsdp_size), mp_policy=policy, reshard_after_forward=reshard
            )
        done |= {id(parameter) for parameter in module.parameters()}
        module.register_forward_hook(lambda *_: report_progress())
        report_progress()
    for buffer in root.buffers():
        buffer.data = buffer.data.to(device)


@cache
def _mesh(device_type: str, fsdp_size: int) -> DeviceMesh:
    if not 0 < fsdp_size < world_size():
        return init_device_mesh(device_type, (world_size(),))
    return init_device_mesh(device_type, (world_size() // fsdp_size, fsdp_size), mesh_dim_names=("replica", "shard"))


def recompute_in_backward(layers: list[nn.Module]) -> None:
    """transformers' own switch works in training mode only, which would turn dropout on."""
    for layer in layers:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False, preserve_rng_state=False)


def free_gathered_weights(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def local_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _shard_group(tensor: Tensor) -> Any:
    return tensor.device_mesh.get_group(tensor.device_mesh.ndim - 1) if isinstance(tensor, DTensor) else None


def whole(tensor: Tensor, dtype: torch.dtype) -> Tensor:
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
    """Returns the norm before clipping, which is the same on every rank."""
    sharded = [parameter.grad for parameter in parameters if parameter.grad is not None]
    gradients = [local_part(gradient) for gradient in sharded]
    squares = torch.stack([gradient.flatten() @ gradient.flatten() for gradient in gradients]).double().sum()
    if (group := _shard_group(sharded[0])) is not None:
        dist.all_reduce(squares, group=group)
    norm = squares.sqrt().item()
    if norm > max_norm:
        torch._foreach_mul_(gradients, max_norm / (norm + 1e-6))
    return norm
