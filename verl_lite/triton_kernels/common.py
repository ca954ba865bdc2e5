"""What the attention kernels share."""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

# It stands for minus infinity, which would give NaN for a query that has seen no key yet.
LOWEST = tl.constexpr(-1e30)
NO_WINDOW = 1 << 30
# A kernel keeps up to this many blocks in shared memory: its own, and those that it is loading ahead.
BLOCKS_IN_SHARED_MEMORY = 6
SMALLEST_SHARED_MEMORY = 99 << 10


@triton.jit
def scaled_scores(left: tl.tensor, right: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Each row of `left` against each row of `right`. A soft cap of 0 is none."""
    scores = tl.dot(left, tl.trans(right), input_precision="ieee") * scale
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)
    return scores


@triton.jit
def add_block(
    scores: tl.tensor, value: tl.tensor, peak: tl.tensor, total: tl.tensor, output: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of the online softmax: `total` and `output` are sums of exp(score - peak), the second with values."""
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    output = tl.dot(weights.to(value.dtype), value, output * decay[:, None], input_precision="ieee")
    return new_peak, total * decay + tl.sum(weights, 1), output


@triton.jit
def load_rows(base: tl.tensor, rows: tl.tensor, present: tl.tensor, SIZE: tl.constexpr, PAD: tl.constexpr) -> tl.tensor:
    """Rows of a matrix that is `SIZE` wide, with zeros up to `PAD` and where a row is not `present`."""
    feature = tl.arange(0, PAD)[None, :]
    return tl.load(base + rows.to(tl.int64)[:, None] * SIZE + feature, present[:, None] & (feature < SIZE), 0.0)


@triton.jit
def store_rows(base: tl.tensor, rows: tl.tensor, present: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    feature = tl.arange(0, values.shape[1])[None, :]
    tl.store(base + rows.to(tl.int64)[:, None] * SIZE + feature, values, present[:, None] & (feature < SIZE))


def padded(size: int) -> int:
    """`tl.dot` takes powers of two from 16 on."""
    return max(16, triton.next_power_of_2(size))


def block_length(tensor: Tensor) -> int:
    """The most tokens in a block, up to 64, for which a kernel's blocks fit the device's shared memory."""
    token_bytes = padded(tensor.shape[-1]) * tensor.element_size()
    # fp32 products use no tensor cores, and a longer block of them would spill out of the registers.
    room = shared_memory(tensor.device) if tensor.element_size() == 2 else SMALLEST_SHARED_MEMORY
    fitting = room // (BLOCKS_IN_SHARED_MEMORY * token_bytes)
    return max(16, min(64, triton.next_power_of_2(fitting + 1) // 2))


def warps_for(tensor: Tensor) -> int:
    """With four warps, the sums of a wide block would not fit their threads' registers."""
    return 8 if block_length(tensor) * padded(tensor.shape[-1]) > 64 * 128 else 4


@cache
def shared_memory(device: torch.device) -> int:
    """The bytes that one program may use. Triton's interpreter, and a card that does not say, get the smallest."""
    card = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return getattr(card, "shared_memory_per_block_optin", SMALLEST_SHARED_MEMORY)
