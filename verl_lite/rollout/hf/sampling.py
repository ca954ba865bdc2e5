"""Samples by inverse CDF: one uniform number a token, from the row's own stream, whatever else is in the batch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from verl_lite.rollout.hf.decoders import LIKELIEST_IDS, LIKELIEST_LOG_PROBS

BLOCK = 128
WHOLE_VOCABULARY = 1 << 30
# On a CPU, the scores of more logits than this would not stay in the cache.
CPU_CACHE_LOGITS = 1 << 18


def candidates_for(top_k: np.ndarray, top_p: np.ndarray, min_p: np.ndarray | float = 0) -> int:
    """How many of the likeliest tokens must be ranked for these rows. 0 means that none of them is truncated."""
    has_no_bound = (top_k == 0) & ((top_p < 1) | (min_p > 0))
    if has_no_bound.any():
        return WHOLE_VOCABULARY
    return int(top_k.max())


def sample(
    logits: Tensor,
    uniforms: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    candidates: int,
    min_p: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs. The log-probs are at the temperature but over the whole vocabulary.

    A running sum over the whole vocabulary is slow, so a block of it is chosen first, and then a token in that block.
    """
    greedy = (temperature == 0)[:, None]
    divisor = torch.where(greedy, 1, temperature[:, None])
    blocks = _in_blocks(logits)
    peaks, log_sums = _summarise(blocks, divisor)
    log_total = log_sums.logsumexp(-1, keepdim=True)
    if candidates:
        min_p = torch.zeros_like(top_p) if min_p is None else min_p
        limits = (top_k[:, None], top_p[:, None], min_p[:, None])
        blocks = _in_blocks(_keep_likeliest(logits, divisor, log_total, *limits, candidates))
        peaks, log_sums = _summarise(blocks, divisor)

    sampled_block, share_of_block = _locate(log_sums.softmax(-1), uniforms[:, None])
    block = torch.where(greedy, peaks.argmax(-1, keepdim=True), sampled_block)
    block_logits = blocks.gather(1, block[..., None].expand(-1, 1, BLOCK))[:, 0]
    scores = block_logits.float() / divisor

    sampled_offset, _ = _locate(scores.softmax(-1), share_of_block)
    offset = torch.where(greedy, scores.argmax(-1, keepdim=True), sampled_offset)
    tokens = (block * BLOCK + offset).clamp(max=logits.shape[-1] - 1)  # Even a NaN must not index past the embedding.
    log_probs = scores.gather(-1, offset) - log_total
    return tokens[:, 0], log_probs[:, 0]


def likeliest(logits: Tensor, temperature: Tensor, count: int) -> dict[str, Tensor]:
    """A step's records of each row's likeliest tokens, from which the host works out those that were kept."""
    divisor = torch.where(temperature == 0, 1, temperature)[:, None]
    log_probs, ids = (logits.float() / divisor).log_softmax(-1).topk(min(count, logits.shape[-1]))
    return {LIKELIEST_IDS: ids.int(), LIKELIEST_LOG_PROBS: log_probs}


def _in_blocks(logits: Tensor) -> Tensor:
    """[row, vocabulary] -> [row, block, BLOCK]."""
    padding = -logits.shape[-1] % BLOCK
    if padding:
        logits = pad(logits, (0, padding), value=-torch.inf)
    return logits.unflatten(-1, (-1, BLOCK))


def _summarise(blocks: Tensor, divisor: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's highest logit, and the log-sum-exp of its scores."""
    if blocks.is_cpu and not torch.compiler.is_compiling() and len(blocks) > 1 and blocks.numel() > CPU_CACHE_LOGITS:
        first_blocks, second_blocks = blocks.chunk(2)
        first_divisor, second_divisor = divisor.chunk(2)
        first_peaks, first_log_sums = _summarise(first_blocks, first_divisor)
        second_peaks, second_log_sums = _summarise(second_blocks, second_divisor)
        return torch.cat([first_peaks, second_peaks]), torch.cat([first_log_sums, second_log_sums])
    peaks = blocks.amax(-1).float().clamp(min=-1e30)  # A peak of -inf would make its block's scores NaN.
    scores = (blocks.float() - peaks[..., None]).div_(divisor[..., None])
    sums = scores.exp_().sum(-1)
    return peaks, sums.log() + peaks / divisor


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which this share of a row's total falls, and at what share of that entry."""
    ends = weights.double().cumsum(-1)
    point = shares.clamp(0, 1 - 1e-12) * ends[:, -1:]
    index = (ends <= point).sum(-1, keepdim=True).clamp(max=weights.shape[-1] - 1)
    distance_to_end = ends.gather(-1, index) - point
    return index, 1 - distance_to_end / weights.gather(-1, index)


def _keep_likeliest(
    logits: Tensor, divisor: Tensor, log_total: Tensor, top_k: Tensor, top_p: Tensor, min_p: Tensor, candidates: int
) -> Tensor:
    """The logits, with -inf for each token that top-k, min-p or top-p leaves out."""
    ranked, tokens = logits.topk(min(candidates, logits.shape[-1]))
    kept = (torch.arange(ranked.shape[-1], device=logits.device) < top_k) | (top_k == 0)
    probs = (ranked.float() / divisor - log_total).exp()
    kept = kept & (probs >= min_p * probs[:, :1])
    probs = probs * kept
    nucleus_mass = top_p * probs.sum(-1, keepdim=True)
    kept = kept & ((_mass_before(probs) < nucleus_mass) | (top_p == 1))
    truncated = torch.full_like(logits, -torch.inf).scatter(-1, tokens, ranked.masked_fill(~kept, -torch.inf))
    keeps_all = (top_k == 0) & (top_p == 1) & (min_p == 0)
    return torch.where(keeps_all, logits, truncated)


def _mass_before(probs: Tensor) -> Tensor:
    """A running sum that leaves out each entry itself. torch 2.11 cannot compile a long one, so it goes by blocks."""
    blocks = pad(probs, (0, -probs.shape[-1] % BLOCK)).unflatten(-1, (-1, BLOCK))
    totals = blocks.sum(-1)
    before_block = totals.cumsum(-1) - totals
    before_entry = blocks.cumsum(-1) - blocks + before_block[..., None]
    return before_entry.flatten(-2)[:, : probs.shape[-1]]
