"""What a tensor says of its place, and the methods that move or read it."""

import torch
from torch import Tensor
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._device import _device_constructors

from tests.simulated.memory import DEVICE, PINNED, extents_of, kind_of, place
from tests.simulated.operators import TO_THE_HOST, in_a_kernel, local
from tests.simulated.streams import access, host_waits, state

CUDA = torch.device("cuda", 0)
Real = torch._C.TensorBase


def is_on_device(tensor):
    return not local.in_a_kernel and kind_of(tensor) == DEVICE


def to(tensor, *args, copy=False, **kwargs):
    if args and isinstance(args[0], Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
    is_traced = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) and torch.compiler.is_compiling()
    if local.in_a_kernel or is_traced or device is None or device.type == "meta":
        return Real.to(tensor, *args, copy=copy, **kwargs)
    if (device.type == "cuda") == is_on_device(tensor):
        return Real.to(tensor, dtype or tensor.dtype, copy=copy)
    device = CUDA if device.type == "cuda" else TO_THE_HOST
    return torch.ops.aten._to_copy(tensor, dtype=dtype or tensor.dtype, device=device, non_blocking=non_blocking)


def numpy(tensor, force=False):
    if is_on_device(tensor) and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() to copy it first.")
    read_on_the_host(tensor, "Tensor.numpy")
    with in_a_kernel():
        return Real.numpy(tensor, force=force)


def tolist(tensor):
    read_on_the_host(tensor, "Tensor.tolist")
    with in_a_kernel():
        return Real.tolist(tensor)


def read_on_the_host(tensor, what):
    if is_on_device(tensor):
        host_waits(state.current.clock, what)
    if not local.in_a_kernel:
        access(state.host, extents_of([tensor]), [], what)


def pin_memory(tensor, device=None):
    if is_on_device(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    if kind_of(tensor) == PINNED:
        return tensor
    pinned = tensor.clone()
    place(pinned, PINNED)
    return pinned


def resize_storage(storage, nbytes, real=torch.UntypedStorage.resize_):
    """FSDP frees and allocates its gathered weights in this way."""
    memory = getattr(storage, "memory", None)
    if memory:
        memory.resize(nbytes)
    with in_a_kernel():
        real(storage, 0)  # As on a device, what it held is gone.
        real(storage, nbytes)
    return storage


def made_on_the_host(make):
    """These functions copy to the device behind the dispatcher's back."""

    def make_and_move(*args, device=None, **kwargs):
        if device is not None and torch.device(device).type == "cuda":
            return make(*args, **kwargs).to(device)
        return make(*args, **kwargs) if device is None else make(*args, device=device, **kwargs)

    return make_and_move


def install():
    def claimed(name, on_the_device):
        real = getattr(Real, name).__get__
        return property(lambda tensor: on_the_device if is_on_device(tensor) else real(tensor))

    Tensor.device = claimed("device", CUDA)
    Tensor.is_cuda = claimed("is_cuda", True)
    Tensor.is_cpu = claimed("is_cpu", False)
    Tensor.to = to
    Tensor.cpu = lambda tensor: to(tensor, "cpu")
    Tensor.cuda = lambda tensor, device=None, non_blocking=False: to(tensor, CUDA, non_blocking=non_blocking)
    Tensor.numpy = numpy
    Tensor.tolist = tolist
    Tensor.pin_memory = pin_memory
    Tensor.is_pinned = lambda tensor: kind_of(tensor) == PINNED
    Tensor.record_stream = lambda tensor, stream: None
    torch.UntypedStorage.resize_ = resize_storage
    Tensor.new_tensor = lambda like, data, **more: torch.tensor(
        data, **{"dtype": like.dtype, "device": like.device} | more
    )
    # DTensor works out shapes on fake tensors of the whole size, which take no memory.
    propagate = ShardingPropagator._propagate_tensor_meta_non_cached
    ShardingPropagator._propagate_tensor_meta_non_cached = in_a_kernel()(propagate)
    _device_constructors()  # `with torch.device(...)` must go on knowing the real functions.
    torch.tensor = made_on_the_host(torch.tensor)
    torch.as_tensor = made_on_the_host(torch.as_tensor)
