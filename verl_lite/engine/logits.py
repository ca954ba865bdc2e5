"""Log-probs and entropy straight from hidden states. The logits exist for one chunk of the vocabulary at a time."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import linear

from verl_lite.engine.kernels import soft_cap

Entropy = Literal["none", "value", "gradient"]
# This many chunks stay in memory for the backward pass. The others are computed again.
CHUNKS_KEPT = 8


@dataclass(frozen=True)
class Reading:
    """`cap` is the model's soft cap on its logits, and `chunk` the most logits to compute at once."""

    temperature: float
    entropy: Entropy
    cap: float | None
    chunk: int


def read_hidden_states(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, how: Reading
) -> dict[str, Tensor]:
    """What `read_logits` gives for the output layer's logits."""
    room = CHUNKS_KEPT * how.chunk if torch.is_grad_enabled() else 0
    log_probs, entropy = _ChunkedSoftmax.apply(hidden, weight, bias, targets, how, room)
    return {"log_probs": log_probs} | ({} if how.entropy == "none" else {"entropy": entropy})


def read_logits(logits: Tensor, targets: Tensor, temperature: float, entropy: Entropy) -> dict[str, Tensor]:
    log_probs = _cooled(logits, temperature).log_softmax(-1)
    result = {"log_probs": log_probs.gather(-1, targets[:, None])[:, 0].clone()}  # FSDP warns of views.
    if entropy != "none":
        log_probs = log_probs if entropy == "gradient" else log_probs.detach()
        result["entropy"] = -(log_probs.exp() * log_probs).sum(-1)
    return result


class _ChunkedSoftmax(torch.autograd.Function):
    """For each token, with s = score - `top`: `total` is the sum of exp(s), and `moment` the sum of s exp(s)."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, how: Reading, room: int
    ) -> tuple[Tensor, Tensor]:
        total = moment = picked = hidden.new_zeros(len(hidden), dtype=torch.float32)
        top, kept = total + torch.finfo(torch.float32).min, []
        for chunk in _chunks(len(hidden), len(weight), how.chunk):
            logits = _logits(hidden, weight, bias, chunk, how.cap)
            if (room := room - logits.numel()) >= 0:
                kept.append(logits)
            scores, (column, inside) = _cooled(logits, how.temperature), _find(targets, chunk)
            picked = torch.where(inside, scores.gather(-1, column)[:, 0], picked)
            earlier_top, top = top, torch.maximum(top, scores.amax(-1))
            drop, scores = earlier_top - top, scores - top[:, None]
            shares = scores.exp()
            if how.entropy != "none":
                moment = (moment + drop * total) * drop.exp() + scores.mul_(shares).sum(-1)
            total = total * drop.exp() + shares.sum(-1)
        entropy = total.log() - moment / total
        if how.entropy != "gradient":
            ctx.mark_non_differentiable(entropy)
        ctx.how = how
        ctx.save_for_backward(hidden, weight, bias, targets, top, total, moment, *kept)
        return picked - top - total.log(), entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        """By the scores, a log-prob has the gradient one_hot - p, and the entropy -p (s - moment / total)."""
        hidden, weight, bias, targets, top, total, moment, *kept = ctx.saved_tensors
        how: Reading = ctx.how
        of_log_probs, of_entropy = (gradient[:, None] / how.temperature for gradient in gradients)
        of_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        of_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.empty_like(bias) if bias is not None and bias.requires_grad else None
        for index, chunk in enumerate(_chunks(len(hidden), len(weight), how.chunk)):
            logits = kept[index] if index < len(kept) else _logits(hidden, weight, bias, chunk, how.cap)
            scores, pull = _cooled(logits, how.temperature) - top[:, None], of_log_probs
            if how.entropy == "gradient":
                pull = pull + of_entropy * (scores - (moment / total)[:, None])
            column, inside = _find(targets, chunk)
            of_logits = scores.exp_().mul_(pull / -total[:, None])
            of_logits.scatter_add_(-1, column, of_log_probs * inside[:, None])
            if how.cap:
                of_logits *= 1 - (logits.float() / how.cap).square()
            of_logits = of_logits.to(hidden.dtype)
            of_hidden += of_logits @ weight[chunk]
            if of_weight is not None:
                torch.mm(of_logits.T, hidden, out=of_weight[chunk])
            if of_bias is not None:
                of_bias[chunk] = of_logits.sum(0)
        return of_hidden, of_weight, of_bias, None, None, None


def _chunks(tokens: int, vocabulary: int, most_logits: int) -> list[slice]:
    """Their width is a power of two, as a GPU's matrix kernels like it."""
    width = 1 << max(0, (most_logits // max(1, tokens)).bit_length() - 1)
    return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice, cap: float | None) -> Tensor:
    return soft_cap(linear(hidden, weight[chunk], None if bias is None else bias[chunk]), cap)


def _cooled(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def _find(targets: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """The column of the chunk that is nearest to each target, and whether it is the target."""
    nearest = targets.clamp(chunk.start, chunk.stop - 1)
    return nearest[:, None] - chunk.start, nearest == targets
