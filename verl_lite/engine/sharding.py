"""FSDP2 over a model's layers, and the few things we do with sharded tensors."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from verl_lite.config.plan import ceil_div
from verl_lite.config.roles import FsdpConfig
from verl_lite.devices.collectives import local_part, shard_group, world_size
from verl_lite.devices.meshes import meshes
from verl_lite.engine.expert_parallel import ExpertParallel
from verl_lite.models.layers import is_a_stack_of_experts
from verl_lite.utils.progress import report_progress


def shard(
    root: nn.Module,
    layers: list[nn.Module],
    fsdp: FsdpConfig,
    device: torch.device,
    stored_dtype: torch.dtype,
    compute_dtype: torch.dtype,
    experts: ExpertParallel | None = None,
) -> None:
    """Read one layer at a time and keep this rank's shard of it, so that no rank ever holds the whole model."""
    offloads = fsdp.offload_policy and device.type == "cuda"
    # A single rank needs FSDP only for its bf16 copy of fp32 weights, or to fetch each layer from the host.
    needs_fsdp = world_size() > 1 or stored_dtype != compute_dtype or offloads
    offload_policy = CPUOffloadPolicy() if offloads else OffloadPolicy()
    precision = MixedPrecisionPolicy(param_dtype=compute_dtype, reduce_dtype=torch.float32)
    reshards_layers = fsdp.reshard_after_forward and not keeps_gathered(fsdp)

    placed: set[int] = set()  # The root's parameters include the layers', which are in place by then.
    stacks = experts.stacks if experts else []
    for module in [*stacks, *layers, root]:
        for parameter in module.parameters():
            if id(parameter) not in placed:
                parameter.data = parameter.data.to(device, stored_dtype, copy=True)
        if needs_fsdp:
            is_a_stack = module in stacks
            fully_shard(
                module,
                mesh=experts.fsdp_mesh if experts and is_a_stack else meshes.fsdp(device.type, fsdp.fsdp_size),
                # A router may give its weights in fp32 on purpose.
                mp_policy=replace(precision, cast_forward_inputs=not is_a_stack),
                offload_policy=offload_policy,
                reshard_after_forward=reshards_layers and module is not root,
            )
        placed |= {id(parameter) for parameter in module.parameters()}
        module.register_forward_hook(lambda *_: report_progress())
        report_progress()

    if isinstance(root, FSDPModule) and keeps_gathered(fsdp):
        root.set_reshard_after_backward(False)
    for buffer in root.buffers():
        buffer.data = buffer.data.to(device)


@contextmanager
def only_my_rows(fsdp: FsdpConfig, is_quantized: bool, expert_parallel: int = 1) -> Iterator[None]:
    """Save host memory for a model that is loaded in the block, and then goes to `shard`.

    transformers stacks experts, and dequantizes, in private memory, where other weights stay maps of the file. As each
    such weight is handed to its module, all but this rank's shard of it becomes pages that nothing has touched.
    """
    shards = fsdp.shards(world_size())
    least_dimensions = 2 if is_quantized else 3  # Any matrix may be dequantized. Stacked experts have 3 dimensions.

    def keep_my_rows(module: nn.Module, name: str, weight: Tensor | None) -> None:
        if shards == 1 or weight is None:
            return
        is_loaded = getattr(weight, "_is_hf_initialized", False)
        if not is_loaded or weight.ndim < least_dimensions:
            return
        blocks = expert_parallel if is_a_stack_of_experts(module) else 1
        place_in_block, block = divmod(dist.get_rank() % shards, blocks)
        rows_per_block = len(weight) // blocks
        rows_per_rank = ceil_div(rows_per_block, shards // blocks)
        start = block * rows_per_block + place_in_block * rows_per_rank
        my_rows = slice(start, start + rows_per_rank)
        pages = mmap.mmap(-1, weight.nbytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        untouched = torch.frombuffer(pages, dtype=weight.dtype).view(weight.shape)
        untouched[my_rows] = weight.data[my_rows]
        weight.data = untouched

    with nn.modules.module.register_module_parameter_registration_hook(keep_my_rows):
        yield


def keeps_gathered(fsdp: FsdpConfig) -> bool:
    """Whether weights are gathered and cast, and gradients reduced, once for all the micro-batches of a call."""
    return fsdp.keeps_gathered(world_size())


def set_gradient_sync(root: nn.Module, wanted: bool) -> None:
    """Without the sync, a backward pass only adds to this rank's whole gradients, in fp32."""
    if isinstance(root, FSDPModule):
        root.set_requires_gradient_sync(wanted)


def free_gathered_weights(root: nn.Module) -> None:
    for module in root.modules():
        if isinstance(module, FSDPModule):
            module.reshard()


def clip_gradients(parameters: list[nn.Parameter], max_norm: float) -> float:
    """Returns the norm before clipping, which is the same on every rank.

    The norm is summed row by row. On CPU, one norm of 28 million fp32 values is 0.15% low, so a shard's size would
    change the result.
    """
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    row_norms = [torch.linalg.vector_norm(local_part(gradient), dim=-1).flatten() for gradient in gradients]
    sum_of_squares = torch.cat(row_norms).double().square().sum()
    # The first gradient is no expert's. Each rank of its group has a shard of its own of the experts too.
    group = shard_group(gradients[0])
    if group is not None:
        dist.all_reduce(sum_of_squares, group=group)
    norm = sum_of_squares.sqrt().item()
    if norm > max_norm:
        torch._foreach_mul_([local_part(gradient) for gradient in gradients], max_norm / (norm + 1e-6))
    return norm
