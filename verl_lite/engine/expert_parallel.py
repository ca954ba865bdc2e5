"""Expert parallelism: a rank holds some of each layer's experts, and tokens travel to them and back."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from verl_lite.devices.collectives import local_part
from verl_lite.devices.meshes import EXPERT, part_for_fsdp
from verl_lite.models import lora
from verl_lite.models.layers import expert_stacks


class Exchange(NamedTuple):
    """How many rows go to each rank and come from it, and which of this rank's experts each row that comes is for."""

    sent: list[int]
    received: list[int]
    experts: Tensor


class ExpertParallel:
    """Leaves each of the model's `stacks` with this rank's experts. FSDP then shards those over `fsdp_mesh`."""

    def __init__(self, model: nn.Module, mesh: DeviceMesh) -> None:
        self.stacks = expert_stacks(model)
        self.fsdp_mesh = part_for_fsdp(mesh)
        self._group = mesh.get_group(EXPERT)
        adapters = lora.adapted_layers(model).values()
        for stack in self.stacks:
            stack.num_experts //= self._group.size()
            first = self._group.rank() * stack.num_experts
            mine = slice(first, first + stack.num_experts)
            for weight in stack.parameters(recurse=False):
                weight.data = weight.data[mine]
            own_adapters = [adapter for adapter in adapters if adapter.get_base_layer() is stack]
            for adapter in own_adapters:  # peft would add every expert's factors, and before FSDP has gathered ours.
                adapter.forward = stack.__call__
            stack.forward = partial(self._forward, stack, own_adapters, mine)

    def average_gradients(self) -> None:
        """FSDP has divided by the ranks that shard an expert, but all of the group's ranks have sent it tokens."""
        weights = [weight for stack in self.stacks for weight in stack.parameters(recurse=False)]
        for weight in weights:
            if weight.grad is not None:
                local_part(weight.grad).div_(self._group.size())

    def _forward(
        self, stack: Any, adapters: list[Any], mine: slice, hidden: Tensor, chosen: Tensor, weights: Tensor
    ) -> Tensor:
        """`chosen` and `weights` are [token, choice]. A token travels once for each choice."""
        order = chosen.flatten().argsort(stable=True)
        exchange = plan_exchange(chosen, stack.num_experts, self._group)
        outgoing = hidden.index_select(0, order // chosen.shape[1])
        arrived = _AllToAll.apply(outgoing, exchange.sent, exchange.received, self._group)

        # With one row more, a rank that got no token still runs its experts, and so has gradients to reduce.
        rows = nn.functional.pad(arrived, (0, 0, 0, 1))
        experts = nn.functional.pad(exchange.experts, (0, 1))[:, None]
        with _adapted(stack, adapters, mine):
            results = type(stack).forward(stack, rows, experts, rows.new_ones(len(rows), 1))[:-1]

        returned = _AllToAll.apply(results, exchange.received, exchange.sent, self._group)
        by_choice = returned.index_select(0, order.argsort()).view(*chosen.shape, -1)
        return (by_choice * weights[..., None]).sum(1).to(hidden.dtype)


def plan_exchange(chosen: Tensor, experts_per_rank: int, group: dist.ProcessGroup) -> Exchange:
    """The ranks first tell each other their counts. Reading those is the layer's one wait for the device."""
    counts = chosen.new_zeros(2, group.size() * experts_per_rank)
    counts[0].index_add_(0, chosen.flatten(), torch.ones_like(chosen).flatten())
    dist.all_to_all_single(counts[1], counts[0], group=group)
    sent, received = counts.view(2, group.size(), -1).sum(-1).tolist()
    own_numbers = torch.arange(counts.shape[1], device=chosen.device) % experts_per_rank
    return Exchange(sent, received, own_numbers.repeat_interleave(counts[1], output_size=sum(received)))


class _AllToAll(torch.autograd.Function):
    """torch's own differentiable all-to-all would pass by the watchdog."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = (received, sent, group)
        arrived = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(gradients[0], *ctx.way_back), None, None, None


@contextmanager
def _adapted(stack: Any, adapters: list[Any], mine: slice) -> Iterator[None]:
    """In the block, the stack's weights have their adapters added in."""
    plain = dict(stack._parameters)
    try:
        for adapter in adapters:
            name = adapter.parameter_name
            stack._parameters[name] = plain[name] + lora.delta_of_experts(adapter, mine)
        yield
    finally:
        stack._parameters.update(plain)
