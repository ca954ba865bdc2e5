"""Log-probs and entropy straight from hidden states. The logits exist for one chunk of the vocabulary at a time.

A pass keeps four `sums` for each token. With s = score - peak, they are the peak of the scores so far, the total of
exp(s), the moment, which is the total of s exp(s), and the target's score.
"""

from dataclasses import dataclass, replace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn.functional import linear

from verl_lite.engine.fast_path import relative_gap
from verl_lite.engine.varlen import soft_cap

Entropy = Literal["none", "value", "gradient"]
# This many chunks stay in memory for the backward pass. The others are computed again.
CHUNKS_KEPT = 8


@dataclass(frozen=True)
class LogitOptions:
    """`softcap` is the model's soft cap on its logits, and `chunk` the most logits to compute at once."""

    temperature: float
    entropy: Entropy
    softcap: float | None
    chunk: int
    use_triton: bool = False


def read_hidden_states(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: LogitOptions
) -> dict[str, Tensor]:
    """What `read_logits` gives for the output layer's logits."""
    room = CHUNKS_KEPT * options.chunk if torch.is_grad_enabled() else 0
    log_probs, entropy = _ChunkedSoftmax.apply(hidden, weight, bias, targets, options, room)
    return {"log_probs": log_probs} | ({} if options.entropy == "none" else {"entropy": entropy})


def read_logits(logits: Tensor, targets: Tensor, temperature: float, entropy: Entropy) -> dict[str, Tensor]:
    log_probs = _apply_temperature(logits, temperature).log_softmax(-1)
    result = {"log_probs": log_probs.gather(-1, targets[:, None])[:, 0].clone()}  # FSDP warns of views.
    if entropy != "none":
        log_probs = log_probs if entropy == "gradient" else log_probs.detach()
        result["entropy"] = -(log_probs.exp() * log_probs).sum(-1)
    return result


def gap_of_triton(device: torch.device, dtype: torch.dtype, softcap: float | None) -> float:
    """The largest relative error of the Triton kernels, in results and gradients."""
    generator, targets = torch.Generator().manual_seed(0), torch.tensor([0, 77, 8191, 8192, 8999], device=device)
    shapes, options = ((5, 8), (9000, 8)), LogitOptions(0.8, "gradient", softcap, 1 << 16)
    hidden, weight = (torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes)

    def results(use_triton: bool) -> list[Tensor]:
        outputs = list(
            read_hidden_states(hidden, weight, None, targets, replace(options, use_triton=use_triton)).values()
        )
        return [*outputs, *torch.autograd.grad(torch.stack(outputs).sum(), (hidden, weight))]

    pairs = zip(results(True), results(False), strict=True)
    return torch.tensor([relative_gap([ours], [expected]) for ours, expected in pairs]).max().item()


class _ChunkedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, options: LogitOptions, room: int
    ) -> tuple[Tensor, Tensor]:
        sums, kept = hidden.new_zeros(len(hidden), 4, dtype=torch.float32), []
        sums[:, 0] = -1e30
        for chunk in _chunks(len(hidden), len(weight), options.chunk):
            logits = _logits(hidden, weight, bias, chunk)
            if (room := room - logits.numel()) >= 0:
                kept.append(logits)
            _accumulate(logits, targets, sums, chunk, options)
        peak, total, moment, at_target = sums.T
        entropy = total.log() - moment / total
        if options.entropy != "gradient":
            ctx.mark_non_differentiable(entropy)
        ctx.options = options
        ctx.save_for_backward(hidden, weight, bias, targets, sums, *kept)
        return at_target - peak - total.log(), entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, sums, *kept = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # An earlier micro-batch's gradient takes this one in place, which saves a copy of the largest weight.
        earlier = weight.grad if weight.is_leaf else None
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] and earlier is None else None
        grad_bias = torch.empty_like(bias) if bias is not None and bias.requires_grad else None
        for index, chunk in enumerate(_chunks(len(hidden), len(weight), ctx.options.chunk)):
            logits = kept[index] if index < len(kept) else _logits(hidden, weight, bias, chunk)
            grad_logits = _gradient(logits, targets, sums, gradients[0], gradients[1], chunk, ctx.options)
            grad_hidden += grad_logits @ weight[chunk]
            if earlier is not None:
                earlier[chunk].addmm_(grad_logits.T, hidden)
            elif grad_weight is not None:
                torch.mm(grad_logits.T, hidden, out=grad_weight[chunk])
            if grad_bias is not None:
                grad_bias[chunk] = grad_logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None


def _accumulate(logits: Tensor, targets: Tensor, sums: Tensor, chunk: slice, options: LogitOptions) -> None:
    if options.use_triton:
        from verl_lite.triton_kernels.logits import accumulate

        return accumulate(logits, targets, sums, chunk.start, options.temperature, options.softcap)
    earlier_peak, total, moment, at_target = sums.T
    scores = _apply_temperature(soft_cap(logits, options.softcap), options.temperature)
    column, inside = _find(targets, chunk)
    at_target = torch.where(inside, scores.gather(-1, column)[:, 0], at_target)
    peak = torch.maximum(earlier_peak, scores.amax(-1))
    drop, scores = earlier_peak - peak, scores - peak[:, None]
    shares = scores.exp()
    if options.entropy != "none":
        moment = (moment + drop * total) * drop.exp() + scores.mul_(shares).sum(-1)
    sums.copy_(torch.stack([peak, total * drop.exp() + shares.sum(-1), moment, at_target], 1))


def _gradient(
    logits: Tensor, targets: Tensor, sums: Tensor, grad_log_probs: Tensor, grad_entropy: Tensor, chunk: slice,
    options: LogitOptions,
) -> Tensor:  # fmt: skip
    """By the scores, a log-prob has the gradient one_hot - p, and the entropy -p (s - moment / total)."""
    if options.use_triton:
        from verl_lite.triton_kernels.logits import gradient

        settings = (chunk.start, options.temperature, options.softcap)
        return gradient(logits, targets, sums, grad_log_probs, grad_entropy, *settings)
    (peak, total, moment, _), capped = sums.T[..., None], soft_cap(logits, options.softcap)
    scores = _apply_temperature(capped, options.temperature) - peak
    grad_scale = grad_at_target = grad_log_probs[:, None] / options.temperature
    if options.entropy == "gradient":
        grad_scale = grad_scale + grad_entropy[:, None] / options.temperature * (scores - moment / total)
    column, inside = _find(targets, chunk)
    grad_logits = scores.exp_().mul_(grad_scale / -total)
    grad_logits.scatter_add_(-1, column, grad_at_target * inside[:, None])
    if options.softcap:
        grad_logits *= 1 - (capped.float() / options.softcap).square()
    return grad_logits.to(logits.dtype)


def _chunks(tokens: int, vocabulary: int, most_logits: int) -> list[slice]:
    """Their width is a power of two, as a GPU's matrix kernels like it."""
    width = 1 << max(0, (most_logits // max(1, tokens)).bit_length() - 1)
    return [slice(start, min(start + width, vocabulary)) for start in range(0, vocabulary, width)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice) -> Tensor:
    return linear(hidden, weight[chunk], None if bias is None else bias[chunk])


def _apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    return logits.float() if temperature == 1 else logits.float() / temperature


def _find(targets: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """The column of the chunk that is nearest to each target, and whether it is the target."""
    nearest = targets.clamp(chunk.start, chunk.stop - 1)
    return nearest[:, None] - chunk.start, nearest == targets
