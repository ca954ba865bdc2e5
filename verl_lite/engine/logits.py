"""Log-probs and entropy straight from hidden states. The logits exist for one chunk of the vocabulary at a time.

A score is a logit after the soft cap and the temperature. This online softmax keeps four `sums` for each token, where
s = score - peak:

    peak       the highest score so far
    total      the sum of exp(s)
    moment     the sum of s exp(s)
    at_target  the target's score
"""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from verl_lite.attention.varlen import soft_cap
from verl_lite.devices.cpu_products import add_product, linear, write_product
from verl_lite.devices.fast_path import largest_gap, relative_gap

# Whether the entropy is left out, only measured, or part of the loss.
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
    logits_to_keep = CHUNKS_KEPT * options.chunk if torch.is_grad_enabled() else 0
    log_probs, entropy = _ChunkedSoftmax.apply(hidden, weight, bias, targets, options, logits_to_keep)
    result = {"log_probs": log_probs}
    if options.entropy != "none":
        result["entropy"] = entropy
    return result


def read_logits(logits: Tensor, targets: Tensor, temperature: float, entropy: Entropy) -> dict[str, Tensor]:
    """The targets' `log_probs` and, if it is wanted, each row's `entropy`."""
    log_probs = _apply_temperature(logits, temperature).log_softmax(-1)
    at_targets = log_probs.gather(-1, targets[:, None])[:, 0]
    result = {"log_probs": at_targets.clone()}  # FSDP warns of views.
    if entropy == "value":
        log_probs = log_probs.detach()
    if entropy != "none":
        result["entropy"] = -(log_probs.exp() * log_probs).sum(-1)
    return result


def gap_of_triton(device: torch.device, dtype: torch.dtype, softcap: float | None) -> float:
    """The largest relative error of the Triton kernels, in results and gradients."""
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(5, 8, generator=generator).to(device, dtype).requires_grad_()
    weight = torch.randn(9000, 8, generator=generator).to(device, dtype).requires_grad_()
    targets = torch.tensor([0, 77, 8191, 8192, 8999], device=device)  # The first chunk ends after 8191.

    def outputs_and_gradients(use_triton: bool) -> list[Tensor]:
        options = LogitOptions(0.8, "gradient", softcap, chunk=1 << 16, use_triton=use_triton)
        outputs = list(read_hidden_states(hidden, weight, None, targets, options).values())
        gradients = torch.autograd.grad(torch.stack(outputs).sum(), (hidden, weight))
        return [*outputs, *gradients]

    pairs = zip(outputs_and_gradients(use_triton=True), outputs_and_gradients(use_triton=False), strict=True)
    return largest_gap([relative_gap([ours], [expected]) for ours, expected in pairs])


class _ChunkedSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        options: LogitOptions,
        logits_to_keep: int,
    ) -> tuple[Tensor, Tensor]:
        sums = hidden.new_zeros(len(hidden), 4, dtype=torch.float32)
        sums[:, 0] = -1e30  # The peak starts below any score.
        kept_chunks = []
        logits_so_far = 0
        for chunk in _chunks(len(hidden), len(weight), options.chunk):
            logits = _logits(hidden, weight, bias, chunk)
            logits_so_far += logits.numel()
            if logits_so_far <= logits_to_keep:
                kept_chunks.append(logits)
            _accumulate(logits, targets, sums, chunk, options)

        peak, total, moment, at_target = sums.T
        log_probs = at_target - peak - total.log()
        entropy = total.log() - moment / total
        if options.entropy != "gradient":
            ctx.mark_non_differentiable(entropy)
        ctx.options = options
        ctx.save_for_backward(hidden, weight, bias, targets, sums, *kept_chunks)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        grad_log_probs, grad_entropy = gradients
        hidden, weight, bias, targets, sums, *kept_chunks = ctx.saved_tensors
        grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        # An earlier micro-batch's gradient takes this one in place, which saves a copy of the largest weight.
        earlier_grad_weight = weight.grad if weight.is_leaf else None
        grad_weight = None
        if ctx.needs_input_grad[1] and earlier_grad_weight is None:
            grad_weight = torch.empty_like(weight)
        grad_bias = None
        if bias is not None and bias.requires_grad:
            grad_bias = torch.empty_like(bias)

        for index, chunk in enumerate(_chunks(len(hidden), len(weight), ctx.options.chunk)):
            logits = kept_chunks[index] if index < len(kept_chunks) else _logits(hidden, weight, bias, chunk)
            grad_logits = _gradient(logits, targets, sums, grad_log_probs, grad_entropy, chunk, ctx.options)
            grad_hidden += linear(grad_logits, weight[chunk].T)
            if earlier_grad_weight is not None:
                add_product(earlier_grad_weight[chunk], grad_logits.T, hidden)
            elif grad_weight is not None:
                write_product(grad_weight[chunk], grad_logits.T, hidden)
            if grad_bias is not None:
                grad_bias[chunk] = grad_logits.sum(0)
        return grad_hidden, grad_weight, grad_bias, None, None, None


def _accumulate(logits: Tensor, targets: Tensor, sums: Tensor, chunk: slice, options: LogitOptions) -> None:
    """Add one chunk of logits to `sums`, in place."""
    if options.use_triton:
        from verl_lite.triton_kernels.logits import accumulate

        accumulate(logits, targets, sums, chunk.start, options.temperature, options.softcap)
        return
    old_peak, total, moment, at_target = sums.T
    scores = _apply_temperature(soft_cap(logits, options.softcap), options.temperature)
    column, is_target = _find_targets(targets, chunk)
    at_target = torch.where(is_target, scores.gather(-1, column)[:, 0], at_target)

    # The earlier sums are relative to the old peak, so they shrink by as much as the peak rises.
    peak = torch.maximum(old_peak, scores.amax(-1))
    shift = old_peak - peak
    scores = scores - peak[:, None]
    exp_scores = scores.exp()
    if options.entropy != "none":
        moment = (moment + shift * total) * shift.exp() + scores.mul_(exp_scores).sum(-1)
    total = total * shift.exp() + exp_scores.sum(-1)
    sums.copy_(torch.stack([peak, total, moment, at_target], 1))


def _gradient(
    logits: Tensor,
    targets: Tensor,
    sums: Tensor,
    grad_log_probs: Tensor,
    grad_entropy: Tensor,
    chunk: slice,
    options: LogitOptions,
) -> Tensor:
    """The gradient of one chunk of logits.

    By the scores, a log-prob has the gradient one_hot - p, and the entropy has -p (s - moment / total).
    """
    if options.use_triton:
        from verl_lite.triton_kernels.logits import gradient

        return gradient(
            logits, targets, sums, grad_log_probs, grad_entropy, chunk.start, options.temperature, options.softcap
        )
    peak, total, moment, _ = sums.T[..., None]
    capped = soft_cap(logits, options.softcap)
    scores = _apply_temperature(capped, options.temperature) - peak

    grad_at_target = grad_log_probs[:, None] / options.temperature
    factor_of_p = grad_at_target
    if options.entropy == "gradient":
        factor_of_p = factor_of_p + grad_entropy[:, None] / options.temperature * (scores - moment / total)
    grad_logits = scores.exp_().mul_(factor_of_p / -total)
    column, is_target = _find_targets(targets, chunk)
    grad_logits.scatter_add_(-1, column, grad_at_target * is_target[:, None])
    if options.softcap:
        grad_logits *= 1 - (capped.float() / options.softcap).square()
    return grad_logits.to(logits.dtype)


def _chunks(tokens: int, vocab_size: int, most_logits: int) -> list[slice]:
    """Slices of the vocabulary. A slice's width is a power of two, as a GPU's matrix kernels like it."""
    widest = max(1, most_logits // max(1, tokens))
    width = 1 << (widest.bit_length() - 1)
    return [slice(start, min(start + width, vocab_size)) for start in range(0, vocab_size, width)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None, chunk: slice) -> Tensor:
    return linear(hidden, weight[chunk], None if bias is None else bias[chunk])


def _apply_temperature(logits: Tensor, temperature: float) -> Tensor:
    if temperature == 1:
        return logits.float()
    return logits.float() / temperature


def _find_targets(targets: Tensor, chunk: slice) -> tuple[Tensor, Tensor]:
    """The column of the chunk that is nearest to each target, and whether that column is the target."""
    nearest = targets.clamp(chunk.start, chunk.stop - 1)
    return nearest[:, None] - chunk.start, nearest == targets
