"""The two passes of `engine.logits` over a chunk of logits. Each reads the chunk once, and keeps no fp32 copy of it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 4096


@triton.jit
def _capped(logits: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    logits = logits.to(tl.float32)
    if SOFTCAP > 0:
        logits = SOFTCAP * (2 * tl.sigmoid(logits * (2 / SOFTCAP)) - 1)
    return logits


@triton.jit(do_not_specialize=("offset",))
def _accumulate(
    logits: tl.tensor, targets: tl.tensor, sums: tl.tensor, offset: tl.tensor, width: tl.tensor,
    temperature: tl.tensor, SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row, mine = logits + token * width, sums + token * 4
    peak, total, moment = tl.load(mine), tl.load(mine + 1), tl.load(mine + 2)
    for at in range(0, width, BLOCK):
        column = at + tl.arange(0, BLOCK)
        scores = _capped(tl.load(row + column, column < width, 0.0), SOFTCAP) * (1 / temperature)
        new_peak = tl.maximum(peak, tl.max(tl.where(column < width, scores, -float("inf")), 0))
        drop, scores = peak - new_peak, tl.where(column < width, scores - new_peak, 0.0)
        shares = tl.where(column < width, tl.exp(scores), 0.0)
        moment = (moment + drop * total) * tl.exp(drop) + tl.sum(scores * shares, 0)
        peak, total = new_peak, total * tl.exp(drop) + tl.sum(shares, 0)
    tl.store(mine, peak)
    tl.store(mine + 1, total)
    tl.store(mine + 2, moment)
    target = tl.load(targets + token) - offset
    if (target >= 0) & (target < width):
        tl.store(mine + 3, _capped(tl.load(row + target), SOFTCAP) * (1 / temperature))


@triton.jit(do_not_specialize=("offset",))
def _gradient(
    logits: tl.tensor, targets: tl.tensor, sums: tl.tensor, grad_log_probs: tl.tensor, grad_entropy: tl.tensor,
    grad_logits: tl.tensor, offset: tl.tensor, width: tl.tensor, temperature: tl.tensor,
    SOFTCAP: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    peak, total, moment = tl.load(sums + token * 4), tl.load(sums + token * 4 + 1), tl.load(sums + token * 4 + 2)
    capped = _capped(tl.load(logits + token * width + column, column < width, 0.0), SOFTCAP)
    scores = tl.where(column < width, capped * (1 / temperature) - peak, 0.0)
    grad_log_prob = tl.load(grad_log_probs + token)
    grad_scale = grad_log_prob + tl.load(grad_entropy + token) * (scores - moment / total)
    at_target = tl.where(column == tl.load(targets + token) - offset, grad_log_prob, 0.0)
    grad = (at_target - tl.exp(scores) * (1 / total) * grad_scale) * (1 / temperature)
    if SOFTCAP > 0:
        grad *= 1 - (capped / SOFTCAP) * (capped / SOFTCAP)
    tl.store(grad_logits + token * width + column, grad, column < width)


def accumulate(
    logits: Tensor, targets: Tensor, sums: Tensor, offset: int, temperature: float, softcap: float | None
) -> None:
    tokens, width = logits.shape
    _accumulate[tokens,](logits, targets, sums, offset, width, float(temperature), softcap or 0.0, BLOCK, num_warps=8)


def gradient(
    logits: Tensor, targets: Tensor, sums: Tensor, grad_log_probs: Tensor, grad_entropy: Tensor, offset: int,
    temperature: float, softcap: float | None,
) -> Tensor:  # fmt: skip
    (tokens, width), grad_logits = logits.shape, torch.empty_like(logits)
    _gradient[tokens, triton.cdiv(width, BLOCK)](
        logits, targets, sums, grad_log_probs.contiguous(), grad_entropy.contiguous(), grad_logits, offset, width,
        float(temperature), softcap or 0.0, BLOCK, num_warps=8,
    )  # fmt: skip
    return grad_logits
