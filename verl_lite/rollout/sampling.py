"""Draws tokens by inverse CDF: one uniform number a token, from the row's own stream, whatever else is in the batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 128
WHOLE_VOCABULARY = 1 << 30
# On a CPU, the scores of more logits than this would not stay in the cache.
CPU_CACHE_LOGITS = 1 << 18


def candidates_for(top_k: np.ndarray, top_p: np.ndarray) -> int:
    """How many of the likeliest tokens must be ranked for these rows. 0 means that none of them is truncated."""
    return WHOLE_VOCABULARY if ((top_k == 0) & (top_p < 1)).any() else int(top_k.max())


def sample(
    logits: Tensor, uniforms: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor, candidates: int
) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs. Those are at the temperature but before top-k and top-p, like the trainer's.

    It chooses a block of the vocabulary and then a token in it, since a running sum over all of it is slow.
    """
    greedy = (temperature == 0)[:, None]
    divisor = torch.where(greedy, 1, temperature[:, None])
    blocks = _in_blocks(logits)
    peaks, log_sums = _summarise(blocks, divisor)
    log_total = log_sums.logsumexp(-1, keepdim=True)
    if candidates:
        blocks = _in_blocks(_keep_likeliest(logits, divisor, log_total, top_k[:, None], top_p[:, None], candidates))
        peaks, log_sums = _summarise(blocks, divisor)
    block, within = _locate(log_sums.softmax(-1), uniforms[:, None])
    block = torch.where(greedy, peaks.argmax(-1, keepdim=True), block)
    scores = blocks.gather(1, block[..., None].expand(-1, 1, BLOCK))[:, 0].float() / divisor
    place = torch.where(greedy, scores.argmax(-1, keepdim=True), _locate(scores.softmax(-1), within)[0])
    tokens = (block * BLOCK + place).clamp(max=logits.shape[-1] - 1)  # Even a NaN must not index past the embedding.
    return tokens[:, 0], (scores.gather(-1, place) - log_total)[:, 0]


def _in_blocks(logits: Tensor) -> Tensor:
    if short := -logits.shape[-1] % BLOCK:
        logits = pad(logits, (0, short), value=-torch.inf)
    return logits.unflatten(-1, (-1, BLOCK))


def _summarise(blocks: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's highest logit, and the log-sum-exp of its scores."""
    if blocks.is_cpu and not torch.compiler.is_compiling() and len(blocks) > 1 and blocks.numel() > CPU_CACHE_LOGITS:
        halves = map(_summarise, blocks.chunk(2), divisor.chunk(2))
        peaks, log_sums = map(torch.cat, zip(*halves, strict=True))
        return peaks, log_sums
    peaks = blocks.amax(-1).float().clamp(min=-1e30)
    sums = (blocks.float() - peaks[..., None]).div_(divisor[..., None]).exp_().sum(-1)
    return peaks, sums.log() + peaks / divisor


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which this share of a row's total falls, and at what share of that entry."""
    ends = weights.double().cumsum(-1)
    point = shares.clamp(0, 1 - 1e-12) * ends[:, -1:]
    index = (ends <= point).sum(-1, keepdim=True).clamp(max=weights.shape[-1] - 1)
    return index, 1 - (ends.gather(-1, index) - point) / weights.gather(-1, index)


def _keep_likeliest(
    logits: Tensor, divisor: Tensor, log_total: Tensor, top_k: Tensor, top_p: Tensor, candidates: int
) -> Tensor:
    ranked, tokens = logits.topk(min(candidates, logits.shape[-1]))
    kept = (torch.arange(ranked.shape[-1], device=logits.device) < top_k) | (top_k == 0)
    probs = (ranked.float() / divisor - log_total).exp() * kept
    kept = kept & ((_mass_before(probs) < top_p * probs.sum(-1, keepdim=True)) | (top_p == 1))
    truncated = torch.full_like(logits, -torch.inf).scatter(-1, tokens, ranked.masked_fill(~kept, -torch.inf))
    return torch.where((top_k == 0) & (top_p == 1), logits, truncated)


def _mass_before(probs: Tensor) -> Tensor:
    """A running sum that leaves out each entry itself. It goes by blocks, as torch 2.11 cannot compile a long one."""
    blocks = pad(probs, (0, -probs.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    totals = blocks.sum(-1)
    return (blocks.cumsum(-1) - blocks + (totals.cumsum(-1) - totals)[..., None]).flatten(-2)[:, : probs.shape[-1]]
