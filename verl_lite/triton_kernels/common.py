"""What the attention kernels share."""

import triton
import triton.language as tl
from torch import Tensor

# It stands for minus infinity, which would give NaN for a query that has seen no key yet.
LOWEST = tl.constexpr(-1e30)
NO_WINDOW = 1 << 30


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
    """Tokens in a block, so that a kernel's blocks fit the 99 KiB of shared memory that the smallest GPUs have."""
    return max(16, min(64, (1 << 14) // (padded(tensor.shape[-1]) * tensor.element_size())))
