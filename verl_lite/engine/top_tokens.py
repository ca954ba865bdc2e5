"""Log-probs of tokens other than the sampled one, for distillation and truncated sampling, a few rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

# From some rows of hidden states, or of logits, to their log-probs over the vocabulary.
LogSoftmax = Callable[[Tensor], Tensor]


def likeliest_tokens(
    features: Tensor, log_softmax: LogSoftmax, chunk_rows: int, k: int, vocab_size: int
) -> dict[str, Tensor]:
    """For each row, the `k` likeliest tokens among the first `vocab_size` ids, which the student has too."""
    ids = []
    log_probs = []
    for chunk in features.split(chunk_rows):
        top = log_softmax(chunk)[:, :vocab_size].topk(min(k, vocab_size))
        ids.append(top.indices)
        log_probs.append(top.values)
    return {"top_ids": torch.cat(ids), "log_probs": torch.cat(log_probs)}


def log_probs_at(features: Tensor, log_softmax: LogSoftmax, chunk_rows: int, ids: Tensor) -> Tensor:
    """Each row's log-probs at its `ids`."""

    def gather(chunk: Tensor, chunk_ids: Tensor) -> Tensor:
        return log_softmax(chunk).gather(-1, chunk_ids)

    return _in_chunks(gather, features, ids, chunk_rows)


def logits_at(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk_values: int, ids: Tensor) -> Tensor:
    """Each row's logits at its `ids`, from those rows of the output layer alone."""

    def multiply(chunk: Tensor, chunk_ids: Tensor) -> Tensor:
        logits = torch.bmm(embedding(chunk_ids, weight), chunk[..., None])[..., 0]
        return logits if bias is None else logits + bias[chunk_ids]

    chunk_rows = max(1, chunk_values // (ids.shape[1] * weight.shape[1]))
    return _in_chunks(multiply, hidden, ids, chunk_rows)


def _in_chunks(compute: Callable[[Tensor, Tensor], Tensor], features: Tensor, ids: Tensor, chunk_rows: int) -> Tensor:
    """The backward pass computes each chunk again, so nothing but its result is kept."""
    results = []
    for chunk, chunk_ids in zip(features.split(chunk_rows), ids.split(chunk_rows), strict=True):
        results.append(checkpoint(compute, chunk, chunk_ids, use_reentrant=False))
    return torch.cat(results)


def among_the_kept(log_probs: Tensor, at_kept: Tensor, kept_ids: Tensor) -> Tensor:
    """Each target's log-prob among the tokens that the sampler kept, of which it is the first. -1 pads their ids.

    `at_kept` are their logits over the temperature. A row with no id keeps its log-prob over the whole vocabulary.
    """
    others = at_kept[:, 1:].masked_fill(kept_ids[:, 1:] < 0, -torch.inf)
    among_them = torch.cat([at_kept[:, :1], others], 1).log_softmax(-1)[:, 0]
    return torch.where(kept_ids[:, 0] >= 0, among_them, log_probs)
