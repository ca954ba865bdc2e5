"""Where a tensor claims to be. The mark is on its storage, so that views share it."""

import math

import torch
from torch.distributed.tensor import DTensor

from tests.simulated.cards import properties

DEVICE, PINNED, HOST = "device", "pinned", "host"
# torch's own C++ made the tensor "like" another, and so it is wherever it is first used.
EITHER = "either"
BLOCK = 512  # The allocator rounds up to this.


class Usage:
    def __init__(self):
        self.allocated = 0
        self.peak = 0
        self.total = properties().total_memory
        self.bytes_moved = 0
        self.pageable_bytes_moved = 0
        self.registered = {}  # The length of each range of host memory that was pinned in place, by address.

    def change(self, difference):
        self.allocated += difference
        self.peak = max(self.peak, self.allocated)

    def reset_peak(self, device=None):
        self.peak = self.allocated


usage = Usage()


class Memory:
    def __init__(self, kind):
        self.kind = kind
        self.size = 0
        self.uses = {}  # For each stream: the last work that read or wrote each range of bytes.
        self.last_tick = {}

    def resize(self, nbytes):
        size = -(-nbytes // BLOCK) * BLOCK if self.kind == DEVICE else 0
        if usage.allocated + size - self.size > usage.total:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size / 2**20:.2f} MiB.")
        usage.change(size - self.size)
        self.size = size

    def __del__(self, usage=usage):
        usage.change(-self.size)


def storage_of(tensor):
    while isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    return torch._C.TensorBase.untyped_storage(tensor)


def memory_of(tensor):
    """None for pageable host memory."""
    try:
        storage = storage_of(tensor)
    except (RuntimeError, NotImplementedError):  # Sparse tensors and the compiler's wrappers have no storage.
        return None
    memory = getattr(storage, "memory", None)
    if memory is None and usage.registered and storage.device.type == "cpu" and storage.data_ptr() in usage.registered:
        memory = storage.memory = Memory(PINNED)
    return memory


def extents_of(tensors):
    """Each tensor's `Memory` and the range of bytes that it covers there. Pageable host memory needs no order."""
    extents = []
    for tensor in tensors:
        if memory := memory_of(tensor):
            start = tensor.storage_offset() * tensor.itemsize
            extents.append((memory, start, start + tensor.nbytes if tensor.is_contiguous() else math.inf))
    return extents


def kind_of(tensor):
    memory = memory_of(tensor)
    return memory.kind if memory else HOST


def place(tensor, kind):
    storage = storage_of(tensor)
    storage.memory = Memory(kind)
    storage.memory.resize(storage.nbytes())
    return storage.memory
