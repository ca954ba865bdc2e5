"""Draws tokens by inverse CDF: one uniform number a token, from the row's own stream, whatever else is in the batch."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from verl_lite.rollout.interface import Sampling

BLOCK = 128


def sample(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs. Those are at the temperature but before top-k and top-p, like the trainer's."""
    logits = logits.float()
    log_probs = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = log_probs.argmax(-1, keepdim=True)
    else:
        tokens = _invert_cdf(_keep_likeliest(log_probs.exp(), sampling), uniforms[:, None])
    return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]


def _invert_cdf(probs: Tensor, uniforms: Tensor) -> Tensor:
    """First a block of the vocabulary and then a token in it, since a running sum over all of it is slow."""
    if short := -probs.shape[-1] % BLOCK:
        probs = pad(probs, (0, short))
    blocks = probs.unflatten(-1, (-1, BLOCK))
    block, within = _locate(blocks.sum(-1), uniforms)
    return block * BLOCK + _locate(blocks.take_along_dim(block[..., None], 1)[:, 0], within)[0]


def _locate(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The entry in which this share of a row's total falls, and at what share of that entry."""
    ends = weights.cumsum(-1, dtype=torch.float64)
    point = shares.clamp(0, 1 - 1e-12) * ends[:, -1:]
    index = torch.searchsorted(ends, point, right=True).clamp(max=weights.shape[-1] - 1)
    return index, 1 - (ends.gather(-1, index) - point) / weights.gather(-1, index)


def _keep_likeliest(probs: Tensor, sampling: Sampling) -> Tensor:
    if not sampling.top_k and sampling.top_p == 1:
        return probs
    ranked, tokens = probs.topk(min(sampling.top_k or probs.shape[-1], probs.shape[-1]))
    if sampling.top_p < 1:
        ranked = ranked * (ranked.cumsum(-1) - ranked < sampling.top_p * ranked.sum(-1, keepdim=True))
    return torch.zeros_like(probs).scatter(-1, tokens, ranked)
