"""Counts the FLOPs of products and the bytes of every other kernel, and runs none of the large ones."""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LARGE = 1 << 18
PRODUCTS = {"mm", "addmm", "addmm_", "bmm"}
FREE = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "lift_fresh", "resize_", "set_"}
# They read only what they pick or place, whatever the size of their first argument.
PICKING = {"gather", "index_select", "embedding", "index", "scatter_add_"}
# They do not read their first argument.
OVERWRITING = {"copy_", "zero_", "fill_", "zeros_like", "ones_like", "new_zeros", "_foreach_copy_"}


def size_of(*values):
    """A tensor that is broadcast is read once."""
    tensors = [value for value in tree_leaves(values) if torch.is_tensor(value)]
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)


class Meter(TorchDispatchMode):
    """A large result is allocated and never written, so it takes neither time nor memory."""

    def __init__(self):
        super().__init__()
        self.flops, self.bytes, self.part, self._fused = 0, Counter(), "", False

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def add(self, count, part=None):
        self.bytes[part or self.part] += count

    @contextmanager
    def inside(self, part=None, fused=False):
        """With `fused`, a compiler has counted the bytes already."""
        before = self.part, self._fused
        self.part, self._fused = part or self.part, fused
        yield
        self.part, self._fused = before

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.overloadpacket.__name__
        if any(issubclass(kind, torch.distributed.tensor.DTensor) for kind in types):
            return NotImplemented  # It comes back with the local tensors.
        if operator.namespace == "verl_lite":
            with self, self.inside("Attention"):
                return operator.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs)
        if operator.is_view or name in FREE or operator.namespace == "profiler":
            return operator(*args, **kwargs)
        result = _run_if_small(operator, args, kwargs)
        if name in PRODUCTS:
            self.flops += 2 * result.numel() * args[-1].shape[-2]
        elif self._fused:
            pass
        elif name in PICKING:
            self.add(2 * size_of(args[1:] if name.endswith("_") else result))
        elif "out" in kwargs:
            self.add(size_of(args, kwargs["out"]))
        else:
            schema = operator._schema.arguments
            changed = [value for value, one in zip(args, schema, strict=False) if one.alias_info]
            self.add(size_of(args[name in OVERWRITING :], changed or result))
        return result


def _run_if_small(operator, args, kwargs):
    if not any(torch.is_tensor(value) and value.numel() > LARGE for value in tree_leaves((args, kwargs))):
        return operator(*args, **kwargs)
    if not operator._schema.returns:
        return None
    originals = {}

    def to_meta(tensor):
        meta = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
        originals[id(meta)] = tensor
        return meta

    def from_meta(meta):
        if id(meta) in originals:
            return originals[id(meta)]
        tensor = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype)
        return tensor if tensor.numel() > LARGE else tensor.fill_(1)

    args, kwargs = tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    kwargs |= {"device": "meta"} if "device" in kwargs else {}
    return tree_map_only(torch.Tensor, from_meta, operator(*args, **kwargs))
