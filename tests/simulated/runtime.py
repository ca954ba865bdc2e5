"""`torch.cuda`'s functions, its graphs, and gloo in NCCL's place."""

import ctypes
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated import streams
from tests.simulated.cards import properties
from tests.simulated.memory import extents_of, usage
from tests.simulated.operators import in_a_kernel
from tests.simulated.streams import Capture, access, state


class Graph:
    def capture_begin(self, pool=None, capture_error_mode="global", **_):
        if state.current is state.default:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        state.capture = Capture(capture_error_mode)

    def capture_end(self):
        capture = state.capture
        state.capture = None
        with _disable_current_modes(), in_a_kernel():
            for tensor, before in reversed(capture.undo):
                tensor.copy_(before)
        if capture.spoiled_by:
            raise torch.AcceleratorError(f"CUDA error: the capture was invalidated by {capture.spoiled_by}")
        self._work = [repeat for repeat, _, _ in capture.work]
        self._read = {extent for _, read, _ in capture.work for extent in read}
        self._written = {extent for _, _, written in capture.work for extent in written}

    def replay(self):
        access(state.current, self._read, self._written, "a graph")
        with _disable_current_modes(), in_a_kernel(), torch.inference_mode():
            for repeat in self._work:
                repeat()

    def pool(self):
        return (0, 1)


class Runtime:
    """What `torch.cuda.cudart()` returns."""

    def cudaHostRegister(self, address, length, flags):
        if not length or address in usage.registered:
            return 1
        usage.registered[address] = length
        return 0

    def cudaHostUnregister(self, address):
        del usage.registered[address]
        return 0


class Nccl:
    """A process group that is built by hand, as the weight link's is."""

    Options = SimpleNamespace

    def __init__(self, store, rank, size, options):
        self._gloo = dist.ProcessGroupGloo(store, rank, size, options._timeout)
        self.abort = self._gloo.abort

    def broadcast(self, tensors):
        if not tensors[0].is_cuda:
            raise ValueError("Tensors must be CUDA and dense")
        access(state.current, [], extents_of(tensors), "a broadcast")
        with _disable_current_modes(), in_a_kernel():
            return self._gloo.broadcast(tensors)


def set_sync_debug_mode(mode):
    state.sync_debug_mode = mode


def add_device_guard():
    """torch's C++ switches devices through a table, which in a CPU build has no entry for CUDA. Meta's does nothing."""
    cuda, meta = 1, 14
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * (meta + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[cuda] = guards[meta]


def install():
    functions = {
        "_lazy_init": lambda: None,
        "is_available": lambda: True,
        "is_initialized": lambda: True,
        "is_bf16_supported": lambda **_: True,
        "device_count": lambda: 1,
        "current_device": lambda: 0,
        "set_device": lambda _: None,
        "device": lambda _: nullcontext(),
        "get_device_properties": properties,
        "get_device_name": lambda _=None: properties().name,
        "get_device_capability": lambda _=None: (properties().major, properties().minor),
        "manual_seed_all": lambda _: None,
        "get_rng_state": lambda _=None: torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": lambda *_: None,
        "Stream": streams.Stream,
        "Event": streams.Event,
        "stream": streams.use_stream,
        "current_stream": lambda _=None: state.current,
        "default_stream": lambda _=None: state.default,
        "synchronize": streams.synchronize,
        "get_sync_debug_mode": lambda: state.sync_debug_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": Graph,
        "is_current_stream_capturing": lambda: bool(state.capture) and state.capture.stream is state.current,
        "cudart": Runtime,
        "empty_cache": lambda: None,
        "memory_allocated": lambda _=None: usage.allocated,
        "memory_reserved": lambda _=None: usage.allocated,
        "max_memory_allocated": lambda _=None: usage.peak,
        "reset_peak_memory_stats": usage.reset_peak,
        "mem_get_info": lambda _=None: (usage.total - usage.allocated, usage.total),
    }
    for name, function in functions.items():
        setattr(torch.cuda, name, function)
    torch.accelerator.current_stream = lambda _=None: state.current
    torch._C._host_emptyCache = lambda: None
    add_device_guard()

    init_process_group = dist.init_process_group
    dist.init_process_group = lambda backend, **more: init_process_group(backend.replace("nccl", "gloo"), **more)
    dist.ProcessGroupNCCL = Nccl
    wait = dist.Work.wait
    dist.Work.wait = lambda *args: in_a_kernel()(wait)(*args)  # gloo copies results out of buffers of its own there.
