"""A CUDA graph's rules on a CPU: a step's operators are recorded with their tensors, and only they run again.

So a step that bakes in a Python value, or reads a tensor that has since been replaced, goes wrong as it would on a GPU.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

WAITING_METHODS = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__float__", "__index__", "nonzero"}
WAITING_METHODS |= {"unique", "masked_select", "equal", "allclose"}
# The last would be a copy from the host, which a capture does not allow either.
FORBIDDEN_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "equal", "lift_fresh"}


class Waits(TorchFunctionMode):
    """Counts the calls that would make the host wait for a GPU."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in WAITING_METHODS
        return function(*args, **kwargs or {})


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket.__name__ in FORBIDDEN_OPERATORS:
            raise RuntimeError(f"{operator} is not permitted during a capture")
        result = operator(*args, **kwargs or {})
        # A graph holds addresses, so it would not follow a parameter whose `data` is replaced.
        held = [one.detach() if isinstance(one, torch.nn.Parameter) else one for one in args]
        self.calls.append((operator, held, kwargs or {}, result))
        return result

    def replay(self):
        for operator, args, kwargs, recorded in self.calls:
            for old, new in zip(tree_leaves(recorded), tree_leaves(operator(*args, **kwargs)), strict=True):
                if torch.is_tensor(old) and old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def record(step):
    """It stands in for `rollout.hf.graphs.CudaGraphs`."""
    with Waits() as waits, Recording() as recording:
        step()
    if waits.count:
        raise RuntimeError("Reading the device is not permitted during a capture")
    return recording.replay
