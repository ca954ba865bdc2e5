"""Keeps a CUDA model's weights, or AdamW's moments, in pinned host memory that lasts for the whole run."""

import mmap
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.adamw import adamw

from verl_lite.devices.collectives import local_part
from verl_lite.models.sharded_state import MOMENTS
from verl_lite.utils.progress import report_progress

# The moments cross the bus in pieces of this many values. One stream's piece arrives while the other's leaves.
PIECE = 1 << 25
STREAMS = 2


def pinned_zeros(count: int, dtype: torch.dtype) -> Tensor:
    """torch's own pinned memory is rounded up to a power of two, which would nearly double a 7B model."""
    if not count:
        return torch.zeros(0, dtype=dtype)
    pages = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    tensor = torch.frombuffer(pages, dtype=dtype)
    code = int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), len(pages), 0))
    if code != 0:
        raise MemoryError(f"CUDA could not pin {len(pages) / 2**20:.0f} MiB of host memory for offload (error {code})")
    finalizer = weakref.finalize(tensor.untyped_storage(), _unpin, tensor.data_ptr(), pages)
    finalizer.atexit = False
    report_progress()
    return tensor


def _unpin(address: int, pages: mmap.mmap) -> None:
    """Holding `pages` keeps them mapped until CUDA has let go of them."""
    torch.cuda.cudart().cudaHostUnregister(address)


class OffloadedWeights:
    """Moves this rank's shards between the device and the host, where they start.

    A shard's storage on the device is emptied in place, so FSDP's views of it stay valid.
    """

    def __init__(self, weights: Iterable[nn.Parameter]) -> None:
        self._weights = list(weights)
        self._copies = [pinned_zeros(self._storage(weight).nbytes(), torch.uint8) for weight in self._weights]
        self._is_on_device = True
        self._changed = set(self._weights)
        self.to_host()

    def to_device(self) -> None:
        if self._is_on_device:
            return
        for weight, copy in zip(self._weights, self._copies, strict=True):
            self._storage(weight).resize_(len(copy))
            self._bytes(weight).copy_(copy, non_blocking=True)
        self._is_on_device = True

    def note_change(self) -> None:
        """Have the next `to_host` copy the trained weights."""
        self._changed |= {weight for weight in self._weights if weight.requires_grad}

    def to_host(self) -> None:
        """Only what has changed is copied. The stream's order keeps the memory from being reused before that."""
        for weight, copy in zip(self._weights, self._copies, strict=True):
            if weight in self._changed:
                copy.copy_(self._bytes(weight), non_blocking=True)
            self._storage(weight).resize_(0)
        self._is_on_device = False
        self._changed = set()

    @torch.no_grad()
    def _storage(self, weight: Tensor) -> torch.UntypedStorage:
        return local_part(weight).untyped_storage()

    def _bytes(self, weight: Tensor) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device=weight.device).set_(self._storage(weight))


class _Piece(NamedTuple):
    """The same stretch of a weight, of its gradient and of its moments, with the weight's count of steps."""

    step: Tensor
    weight: Tensor
    gradient: Tensor
    host_moments: list[Tensor]


class OffloadedAdamW(torch.optim.AdamW):
    """AdamW whose moments are never on the device whole. The step itself runs there, piece by piece."""

    def __init__(self, weights: Iterable[nn.Parameter], **settings: Any) -> None:
        super().__init__(weights, **settings)
        self._streams = [torch.cuda.Stream() for _ in range(STREAMS)]
        for weight in self.param_groups[0]["params"]:
            self.state[weight] = {name: _pinned_zeros_like(weight) for name in MOMENTS}
            self.state[weight]["step"] = torch.zeros((), device=weight.device)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        weights = [weight for weight in self.param_groups[0]["params"] if weight.grad is not None]
        longest = min(PIECE, max(local_part(weight).numel() for weight in weights))
        # Each stream has a staging buffer of its own on the device, and the streams take the pieces in turn.
        buffers = [torch.empty(len(MOMENTS), longest, device=weights[0].device) for _ in self._streams]
        for stream in self._streams:
            stream.wait_stream(torch.cuda.current_stream())
        for index, piece in enumerate(self._pieces(weights)):
            turn = index % len(self._streams)
            with torch.cuda.stream(self._streams[turn]):
                self._update(piece, buffers[turn])
        for stream in self._streams:
            stream.synchronize()  # A save reads the moments on the host.
        torch._foreach_add_([self.state[weight]["step"] for weight in weights], 1)

    def _pieces(self, weights: list[nn.Parameter]) -> Iterator[_Piece]:
        for weight in weights:
            assert weight.grad is not None
            state = self.state[weight]
            values = local_part(weight).view(-1)
            gradient = local_part(weight.grad).view(-1)
            moments = [local_part(state[name]).view(-1) for name in MOMENTS]
            for start in range(0, len(values), PIECE):
                stretch = slice(start, start + PIECE)
                yield _Piece(state["step"], values[stretch], gradient[stretch], [moment[stretch] for moment in moments])

    def _update(self, piece: _Piece, buffer: Tensor) -> None:
        settings = self.param_groups[0]
        moments = buffer[:, : len(piece.weight)].unbind()
        for on_device, on_host in zip(moments, piece.host_moments, strict=True):
            on_device.copy_(on_host, non_blocking=True)
        exp_avg, exp_avg_sq = moments
        adamw(
            params=[piece.weight],
            grads=[piece.gradient],
            exp_avgs=[exp_avg],
            exp_avg_sqs=[exp_avg_sq],
            max_exp_avg_sqs=[],
            state_steps=[piece.step.clone()],  # Each call adds one to its count, and a weight may have several pieces.
            fused=True,
            amsgrad=False,
            maximize=False,
            beta1=settings["betas"][0],
            beta2=settings["betas"][1],
            lr=settings["lr"],
            weight_decay=settings["weight_decay"],
            eps=settings["eps"],
        )
        for on_device, on_host in zip(moments, piece.host_moments, strict=True):
            on_host.copy_(on_device, non_blocking=True)


@torch.no_grad()
def _pinned_zeros_like(weight: Tensor) -> Tensor:
    """Pinned zeros that are sharded as the weight is, so that a checkpoint holds them in the same form."""
    shard = local_part(weight)
    pinned = pinned_zeros(shard.numel(), shard.dtype).view(shard.shape)
    if not isinstance(weight, DTensor):
        return pinned
    # `DTensor.from_local` would move it to the mesh's device.
    return DTensor(pinned, weight._spec, requires_grad=False)
