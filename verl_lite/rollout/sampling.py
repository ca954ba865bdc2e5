"""Draws tokens by inverse CDF: one uniform number a token, from the row's own stream, whatever else is in the batch."""

import torch
from torch import Tensor

from verl_lite.rollout.interface import Sampling


def sample(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Tokens and their log-probs. Those are at the temperature but before top-k and top-p, like the trainer's."""
    logits = logits.float()
    log_probs = (logits if sampling.temperature in (0, 1) else logits / sampling.temperature).log_softmax(-1)
    if sampling.temperature == 0:
        tokens = log_probs.argmax(-1, keepdim=True)
    else:
        cumulative = _keep_likeliest(log_probs.exp(), sampling).cumsum(-1, dtype=torch.float64)
        tokens = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
        tokens = tokens.clamp(max=logits.shape[-1] - 1)
    return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]


def _keep_likeliest(probs: Tensor, sampling: Sampling) -> Tensor:
    if not sampling.top_k and sampling.top_p == 1:
        return probs
    ranked, tokens = probs.topk(min(sampling.top_k or probs.shape[-1], probs.shape[-1]))
    if sampling.top_p < 1:
        ranked = ranked * (ranked.cumsum(-1) - ranked < sampling.top_p * ranked.sum(-1, keepdim=True))
    return torch.zeros_like(probs).scatter(-1, tokens, ranked)
