"""Our Triton kernels, and torch's flash attention, on the simulated device.

With `TRITON_INTERPRET=1` they run under Triton's interpreter. That is slow, so otherwise plain torch computes what each
launcher would. Either way, a launch checks its tensors' device and stream, and a capture records it.
"""

import ctypes
import os
from functools import partial

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from tests.simulated.memory import DEVICE, EITHER, kind_of
from tests.simulated.operators import enqueue, in_a_kernel, tensors_in
from tests.simulated.streams import state

FLASH = torch.library.Library("aten", "IMPL")


def launch(kernel, name, *args, **kwargs):
    """Nothing says which tensors a kernel writes, so all of them count as written."""
    tensors = list(tensors_in((*args, *kwargs.values())))
    if any(kind_of(tensor) not in (DEVICE, EITHER) for tensor in tensors):
        raise ValueError(f"A pointer argument of {name} cannot be accessed from Triton (cpu tensor?)")
    enqueue(state.current, [], tensors, name, partial(kernel, *args, **kwargs))
    with _disable_current_modes(), in_a_kernel():
        kernel(*args, **kwargs)


class StandIn:
    """It is launched as a Triton kernel is, with the same arguments."""

    def __init__(self, function):
        self._function = function

    def __getitem__(self, grid):
        return partial(launch, self._function, self._function.__name__)


def install():
    from verl_lite.triton_kernels import logits, packed_attention, paged_attention

    FLASH.impl("_flash_attention_forward", flash_forward, "CPU")
    FLASH.impl("_flash_attention_backward", flash_backward, "CPU")
    if os.environ.get("TRITON_INTERPRET") == "1":
        interpret()
        paged_attention.MOST_SPLITS = 2  # Each split is a program, and the interpreter runs them one by one.
        return
    packed_attention._forward = StandIn(packed_forward)
    packed_attention._backward_queries = StandIn(packed_backward_queries)
    packed_attention._backward_keys = StandIn(packed_backward_keys)
    paged_attention._attend = StandIn(paged_attend)
    paged_attention._merge = StandIn(paged_merge)
    logits._accumulate = StandIn(accumulate_logits)
    logits._gradient = StandIn(logits_gradient)


def interpret():
    """The interpreter keeps bf16 as integers, and would multiply those."""
    import triton.language as tl
    from triton.runtime import interpreter

    builder = interpreter.InterpreterBuilder
    run, dot, cast = interpreter.InterpretedFunction.run, builder.create_dot, builder.cast_impl

    def convert(self, source, target):
        if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
            return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
        if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
            rounded = (source.data.view(np.uint32) + np.uint32(0x8000)) >> 16
            return interpreter.TensorHandle(rounded.astype(np.uint16), tl.bfloat16)
        return cast(self, source, target)

    def multiply(self, left, right, *rest):
        return dot(self, convert(self, left, tl.float32), convert(self, right, tl.float32), *rest)

    patched_modules = set()

    def run_kernel(self, *args, **kwargs):
        patched_modules.clear()
        run(self, *args, **kwargs)

    def call_from_a_kernel(self, *args, **kwargs):
        """The interpreter would patch the language anew at each call, which takes most of its time."""
        if self.fn.__module__ not in patched_modules:
            patched_modules.add(self.fn.__module__)
            interpreter._patch_lang(self.fn)
        return self.rewrite()(*args, **kwargs)

    builder.cast_impl = convert
    builder.create_dot = multiply
    interpreter.InterpretedFunction.__call__ = call_from_a_kernel
    interpreter.InterpretedFunction.run = lambda self, *args, **kwargs: launch(
        partial(run_kernel, self), self.__name__, *args, **kwargs
    )


def capped(scores, cap):
    return (scores / cap).tanh() * cap if cap else scores


def oldest_seen(position, window, chunked):
    return position - position % window if chunked else position - window + 1


def packed_attention_of(query, key, value, paths, tiles, scale, window, SOFTCAP, CHUNKED, **_):
    """The output and the log-sum-exp. Keys and values have a head for each of the queries'."""
    outputs, log_sums = [], []
    for first, start, stop, path_start, prefix_length, _ in tiles.view(-1, 6).tolist():
        if first == start:
            seen = torch.cat([paths[path_start : path_start + prefix_length], torch.arange(start, stop)])
            theirs = torch.arange(len(seen))
            mine = theirs[prefix_length:, None]
            hidden = (theirs > mine) | (theirs < oldest_seen(mine, window, CHUNKED))
            scores = capped(torch.einsum("qhd,khd->hqk", query[start:stop], key[seen]) * scale, SOFTCAP)
            scores = scores.masked_fill(hidden, -torch.inf)
            outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), value[seen]))
            log_sums.append(scores.logsumexp(-1).T)
    return torch.cat(outputs), torch.cat(log_sums)


def for_each_query_head(query, key, value):
    return [
        tensor.detach().float().repeat_interleave(query.shape[1] // tensor.shape[1], 1)
        for tensor in (query, key, value)
    ]


def packed_forward(query, key, value, output, log_sum, **settings):
    results = packed_attention_of(*for_each_query_head(query, key, value), **settings)
    output.copy_(results[0])
    log_sum.copy_(results[1])


def packed_gradients(query, key, value, log_sum, grad_output, means, **settings):
    """`log_sum` may hold a sink's share too, and `means` are the kernel's weighted means of the weights' gradient."""
    with torch._C._ForceDispatchKeyGuard(*WITH_AUTOGRAD), torch.enable_grad():
        inputs = [tensor.requires_grad_() for tensor in for_each_query_head(query, key, value)]
        output, own_log_sum = packed_attention_of(*inputs, **settings)
        share = (own_log_sum - log_sum).exp()
        total = (share * ((output * grad_output).sum(-1) - means)).sum()
        return torch.autograd.grad(total, inputs)


# An operator's own code runs below autograd.
WITH_AUTOGRAD = (torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set())


def packed_backward_queries(query, key, value, output, log_sum, grad_output, means, grad_query, **settings):
    means.copy_((grad_output.float() * output).sum(-1))
    grad_query.copy_(packed_gradients(query, key, value, log_sum, grad_output, means, **settings)[0])


def packed_backward_keys(query, key, value, log_sum, grad_output, means, grad_key, grad_value, positions, **settings):
    gradients = packed_gradients(query, key, value, log_sum, grad_output, means, **settings)
    grad_key.copy_(gradients[1])
    grad_value.copy_(gradients[2])


def flash_attention_of(
    query, key, value, query_ends, key_ends, is_causal, scale, window_size_left, window_size_right, **_
):
    """What torch's varlen attention calls. A sequence's queries are at its last positions."""
    if query.dtype not in (torch.bfloat16, torch.float16) or query_ends.dtype != torch.int32:
        raise RuntimeError("FlashAttention only supports fp16 and bf16, with int32 lengths")
    lengths = [ends.diff().tolist() for ends in (query_ends, key_ends, key_ends)]
    outputs = []
    for mine, keys, values in zip(*map(torch.split, (query, key, value), lengths), strict=True):
        distance = torch.arange(len(keys))[-len(mine) :, None] - torch.arange(len(keys))
        ahead = 0 if is_causal else window_size_right if window_size_right >= 0 else len(keys)
        hidden = (distance < -ahead) | (distance > (window_size_left if window_size_left >= 0 else len(keys)))
        scores = torch.einsum("qhd,khd->hqk", mine.float(), keys.float()).mul(scale).masked_fill(hidden, -torch.inf)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(-1), values.float()))
    return torch.cat(outputs).to(query.dtype)


def flash_forward(query, key, value, query_ends, key_ends, longest, longest_keys, dropout, is_causal, mask, **more):
    output = flash_attention_of(query, key, value, query_ends, key_ends, is_causal, **more)
    return output, torch.zeros(query.shape[1], len(query)), torch.zeros(2), torch.zeros(()), torch.zeros(0)


def flash_backward(grad_output, query, key, value, output, log_sum, query_ends, key_ends, *rest, **more):
    with torch._C._ForceDispatchKeyGuard(*WITH_AUTOGRAD), torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        return torch.autograd.grad(
            flash_attention_of(*inputs, query_ends, key_ends, rest[3], **more), inputs, grad_output
        )


def pool_at(address, slots, like):
    memory = (ctypes.c_char * (slots * like[0].nbytes)).from_address(address)
    return torch.frombuffer(memory, dtype=like.dtype).view(slots, *like.shape[1:])


def paged_attend(
    query, key, value, addresses, table, seats, lengths, parts, log_sums, scale, window, width, softcap, group, *_,
    CHUNKED, **__,
):  # fmt: skip
    """The first split does all the work."""
    parts = parts.view(*log_sums.shape, -1).zero_()
    log_sums.fill_(-1e30)
    for row, (seat, length) in enumerate(zip(seats.tolist(), lengths.tolist(), strict=True)):
        if length:
            slots = table[seat, max(0, oldest_seen(length - 1, window, CHUNKED)) : length].long()
            keys, values = (pool_at(address, int(slots.max()) + 1, key) for address in addresses.tolist())
            keys[slots[-1]] = key[row]
            values[slots[-1]] = value[row]
            mine, keys, values = for_each_query_head(query[row, None], keys[slots], values[slots])
            scores = capped((mine * keys).sum(-1) * scale, softcap)
            parts[row, :, 0] = (scores.softmax(0)[..., None] * values).sum(0)
            log_sums[row, :, 0] = scores.logsumexp(0)


def paged_merge(parts, log_sums, output, *_, **__):
    output.copy_((parts * log_sums.softmax(-1)[..., None]).sum(2))


def accumulate_logits(chunk, targets, sums, offset, width, temperature, softcap, *_, **__):
    from verl_lite.engine.logits import LogitOptions, _accumulate

    options = LogitOptions(temperature, "gradient", softcap, 0)
    _accumulate(chunk.float(), targets, sums, slice(offset, offset + width), options)


def logits_gradient(
    chunk, targets, sums, grad_log_probs, grad_entropy, result, offset, width, temperature, softcap, *_, **__
):
    from verl_lite.engine.logits import LogitOptions, _gradient

    options = LogitOptions(temperature, "gradient", softcap, 0)
    columns = slice(offset, offset + width)
    result.copy_(_gradient(chunk.float(), targets, sums, grad_log_probs, grad_entropy, columns, options))
