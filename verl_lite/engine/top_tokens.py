"""Log-probs of other tokens than the sampled one, for distillation. They take a few rows of logits at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# From some hidden states to their log-probs over the vocabulary.
Distribution = Callable[[Tensor], Tensor]


def likeliest(hidden: Tensor, distribution: Distribution, rows: int, count: int, below: int) -> dict[str, Tensor]:
    """For each row, the `count` likeliest tokens among the ids `below`, which the student has too."""
    found = [distribution(part)[:, :below].topk(min(count, below)) for part in hidden.split(rows)]
    return {"top_ids": torch.cat([one.indices for one in found]), "log_probs": torch.cat([one.values for one in found])}


def log_probs_at(hidden: Tensor, distribution: Distribution, rows: int, ids: Tensor) -> Tensor:
    """The backward pass computes each part's logits again, so that none are kept."""
    parts = zip(hidden.split(rows), ids.split(rows), strict=True)
    return torch.cat(
        [checkpoint(lambda h, i: distribution(h).gather(-1, i), *part, use_reentrant=False) for part in parts]
    )
