"""Runs each operator on the CPU, under CUDA's rules."""

import threading
from contextlib import contextmanager
from functools import cache, partial

import torch
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from tests.simulated.cards import properties
from tests.simulated.memory import (
    DEVICE,
    EITHER,
    HOST,
    PINNED,
    extents_of,
    kind_of,
    memory_of,
    place,
    storage_of,
    usage,
)
from tests.simulated.streams import access, host_waits, refuse_in_a_capture, state

aten = torch.ops.aten
CPU = torch.device("cpu")
# To torch's C++ every tensor is on "cpu", so a move to the host needs another name.
TO_THE_HOST = torch.device("cpu", 0)
# Their result, or its size, is needed on the host.
WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_consecutive", "equal", "bincount"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
PRODUCTS = {"mm", "bmm"}
# Only the first argument's shape or address is used.
LIKE = {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_zeros", "new_ones", "new_full"}
LIKE |= {"new_empty_strided"}
UNTOUCHED = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}
METADATA = {"set_", "_has_compatible_shallow_copy_type", "is_same_size", "lift_fresh", "_unsafe_view", "detach_"}


class _Local(threading.local):
    in_a_kernel = False


local = _Local()


@contextmanager
def in_a_kernel():
    """Within it, tensors are what they really are."""
    before = local.in_a_kernel
    local.in_a_kernel = True
    try:
        yield
    finally:
        local.in_a_kernel = before


def tensors_in(values):
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


@cache
def traits_of(operator):
    """Its name, the arguments that it writes, and whether it only makes views."""
    arguments = operator._schema.arguments
    written = [(at, one.name) for at, one in enumerate(arguments) if one.alias_info and one.alias_info.is_write]
    name = operator.overloadpacket.__name__
    if operator.namespace == "c10d":  # Their schemas do not say that they fill their first argument.
        written = [(0, arguments[0].name)]
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_composite = has_kernel("CompositeImplicitAutograd") and not has_kernel("CPU")
    is_view = name in METADATA or (not written and any(one.alias_info for one in arguments))
    return name, written, is_view, is_composite


class SimulatedDevice(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if DTensor in types:
            return NotImplemented
        if local.in_a_kernel or operator.namespace in ("profiler", "prim"):
            return operator(*args, **kwargs)
        name, _, is_view, is_composite = traits_of(operator)
        if is_composite:  # Inference mode hands these over whole.
            with self:
                return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if is_view:
            return run(operator, args, kwargs)
        if operator.namespace in (
            "verl_lite",
            "transformers",
            "torch_attn",
        ):  # Their Python makes tensors and launches kernels.
            with self:
                return operator.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args, **kwargs)
        if name in ("_to_copy", "copy_"):
            return copy(operator, args, kwargs)
        return compute(operator, args, kwargs)


def run(operator, args, kwargs):
    name = traits_of(operator)[0]
    with in_a_kernel():
        if name == "histc":  # Only CUDA counts integers.
            return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        if name in PRODUCTS and args[0].dtype == torch.bfloat16 and not isinstance(args[0], FakeTensor):
            # A tensor core adds in fp32 too, and most CPUs are very slow in bf16.
            product = args[0].float() @ args[1].float()
            return kwargs["out"].copy_(product) if "out" in kwargs else product.bfloat16()
        return operator(*args, **kwargs)


def compute(operator, args, kwargs):
    name, written_arguments, _, _ = traits_of(operator)
    tensors = list(tensors_in((*args, *kwargs.values())))
    kind = destination(kwargs, tensors)
    if kind == DEVICE and name not in LIKE:
        check_devices(operator, args, tensors)
    written = list(tensors_in(args[at] if at < len(args) else kwargs.get(key) for at, key in written_arguments))
    read = [] if name in LIKE else tensors
    result = launch(operator, args, really(kwargs), kind, read, written)
    if kind == DEVICE and waits(name, args, kwargs):
        host_waits(state.current.clock, str(operator))
    return result


def copy(operator, args, kwargs):
    in_place = operator is aten.copy_.default
    source = args[1] if in_place else args[0]
    if not isinstance(source, torch.Tensor):
        return compute(operator, args, kwargs)
    non_blocking = (len(args) > 2 and args[2]) or kwargs.get("non_blocking", False)
    origin = kind_of(source)
    target = kind_of(args[0]) if in_place else destination(kwargs, [source], is_copy=True)
    if origin == DEVICE and target == HOST and non_blocking and not in_place:
        target = PINNED  # torch allocates pinned memory for such a copy.
    written = [args[0]] if in_place else []
    crosses = DEVICE in (origin, target) and {origin, target} & {HOST, PINNED}
    if not crosses:
        return launch(operator, args, really(kwargs), DEVICE if origin == DEVICE else target, [source], written)
    usage.bytes_moved += source.nbytes
    if HOST in (origin, target):
        usage.pageable_bytes_moved += source.nbytes
        refuse_in_a_capture("a copy between the device and unpinned memory")
    result = launch(operator, args, really(kwargs), target, [source], written, stream=state.current)
    if not non_blocking or target == HOST:
        host_waits(state.current.clock, "a blocking copy")
    return result


def launch(operator, args, kwargs, kind, read, written, stream=None):
    """New tensors among the results get the place `kind`."""
    stream = stream or (state.current if kind == DEVICE else state.host)
    capture = state.capture if stream is not state.host else None
    if capture:
        with in_a_kernel():
            capture.undo += [(tensor, tensor.clone()) for tensor in written]
    result = run(operator, args, kwargs)
    given = {id(storage_of(tensor)) for tensor in tensors_in((*args, *kwargs.values()))}
    new = [tensor for tensor in tensors_in([result]) if id(storage_of(tensor)) not in given]
    if kind != HOST:
        for tensor in new:
            place(tensor, kind)
        for tensor in written:
            if kind == DEVICE and kind_of(tensor) == EITHER:
                place(tensor, DEVICE)
            elif kind_of(tensor) == DEVICE:  # An `out` may have grown.
                memory_of(tensor).resize(storage_of(tensor).nbytes())
    if traits_of(operator)[0] not in UNTOUCHED:
        repeat = partial(run_again, operator, addresses(args), kwargs, result) if capture else None
        enqueue(stream, read, written + new, str(operator), repeat)
    return result


def enqueue(stream, read, written, what, repeat):
    read = extents_of(read)
    written = extents_of(written)
    if state.capture and stream is not state.host:
        state.capture.work.append((repeat, read, written))
    elif read or written:
        access(stream, read, written, what)


def addresses(args):
    """A graph holds addresses, so it does not follow a parameter whose `data` is replaced."""
    with in_a_kernel():
        return [one.detach() if isinstance(one, torch.nn.Parameter) else one for one in args]


def run_again(operator, args, kwargs, recorded):
    for old, new in zip(tensors_in([recorded]), tensors_in([run(operator, args, kwargs)]), strict=True):
        if old.data_ptr() != new.data_ptr():
            old.copy_(new)


def destination(kwargs, tensors, is_copy=False):
    device = kwargs.get("device")
    if device is not None and device.type == "cuda":
        return DEVICE
    if kwargs.get("pin_memory"):
        return PINNED
    # Python's bindings always say whether to pin. torch's C++ passes another tensor's options, which never do.
    is_from_python = "pin_memory" in kwargs and not is_copy
    if device == TO_THE_HOST or (device is not None and (is_from_python or device.type == "meta")):
        return HOST
    kinds = set(map(kind_of, tensors))
    if DEVICE in kinds:
        return DEVICE
    return EITHER if kinds <= {EITHER} else HOST


def really(kwargs):
    if "device" in kwargs and kwargs["device"] is not None and kwargs["device"].type != "meta":
        kwargs = kwargs | {"device": CPU}
    return kwargs | {"pin_memory": False} if kwargs.get("pin_memory") else kwargs


def check_devices(operator, args, tensors):
    """CUDA takes a host tensor with no dimensions as a number, and copies a host's indices itself."""
    name = traits_of(operator)[0]
    indices = list(tensors_in(args[1:2])) if name in INDEXING and kind_of(args[0]) == DEVICE else []
    for tensor in tensors:
        kind = kind_of(tensor)
        if kind == EITHER:
            place(tensor, DEVICE)
        elif kind != DEVICE and any(tensor is index for index in indices):
            host_waits(state.current.clock, "indices that are on the host")
        elif kind != DEVICE and (tensor.ndim or name.startswith("_fused") or (name[-1] == "_" and tensor is args[0])):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found at least two devices, cuda:0 and cpu, "
                f"in {operator}"
            )


def waits(name, args, kwargs):
    if name in INDEXING:
        return any(index.dtype == torch.bool for index in tensors_in(args[1:2]))
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "_grouped_mm":  # Elsewhere torch reads the offsets on the host, and loops over the groups.
        return properties().major not in (9, 10) or args[0].dtype != torch.bfloat16
    return name in WAITING
