"""Losses as a term for each token. Weights from `aggregation.py` sum them, so no split of the batch changes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from verl_lite.config.roles import ActorConfig
from verl_lite.registry import register_policy_loss

TokenLoss = tuple[Tensor, dict[str, Tensor]]
MAX_LOG_RATIO = 20


@dataclass(frozen=True)
class PolicyInputs:
    """The tokens of some whole sequences, flat. `row` says which of the `rows` sequences a token belongs to."""

    log_probs: Tensor
    old_log_probs: Tensor
    advantages: Tensor
    mask: Tensor
    row: Tensor
    rows: int
    named: Mapping[str, Tensor] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Tensor:
        """For each token, an input that the loss `needs`."""
        if name not in self.named:
            raise KeyError(f"To read {name}, register the loss with needs=[{name!r}]")
        return self.named[name]

    @property
    def log_ratio(self) -> Tensor:
        return self.log_probs - self.old_log_probs

    @property
    def ratio(self) -> Tensor:
        return self.log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()

    def response_sums(self, values: Tensor) -> Tensor:
        """One number for each response: the sum over its unmasked tokens."""
        return values.new_zeros(self.rows).index_add(0, self.row, values * self.mask)

    def response_mean(self, values: Tensor) -> Tensor:
        """For each token, the mean over its response."""
        counts = self.response_sums(torch.ones_like(values)).clamp(min=1)
        return (self.response_sums(values) / counts)[self.row]


def _clip(ratio: Tensor, config: ActorConfig) -> Tensor:
    return ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)


def _pessimistic(ratio: Tensor, advantages: Tensor, config: ActorConfig) -> TokenLoss:
    plain = -advantages * ratio
    clipped = -advantages * _clip(ratio, config)
    return torch.maximum(plain, clipped), {"pg_clipfrac": clipped > plain}


@register_policy_loss("vanilla")
def vanilla(inputs: PolicyInputs, config: ActorConfig) -> TokenLoss:
    loss, metrics = _pessimistic(inputs.ratio, inputs.advantages, config)
    ceiling = -inputs.advantages * config.clip_ratio_c
    capped = (inputs.advantages < 0) & (loss > ceiling)
    return torch.where(capped, ceiling, loss), metrics | {"pg_clipfrac_lower": capped}


@register_policy_loss("gspo")
def gspo(inputs: PolicyInputs, config: ActorConfig) -> TokenLoss:
    # The value is the response's mean log-ratio, and the gradient is the token's own.
    log_ratio = inputs.response_mean(inputs.log_ratio).detach() + (inputs.log_probs - inputs.log_probs.detach())
    return _pessimistic(log_ratio.clamp(max=10).exp(), inputs.advantages, config)


@register_policy_loss("cispo")
def cispo(inputs: PolicyInputs, config: ActorConfig) -> TokenLoss:
    ratio = inputs.ratio.detach()
    weight = _clip(ratio, config)
    return -weight * inputs.advantages * inputs.log_probs, {"pg_clipfrac": weight != ratio}


@register_policy_loss("sapo")
def sapo(inputs: PolicyInputs, config: ActorConfig) -> TokenLoss:
    tau = torch.full_like(inputs.advantages, config.tau_neg).masked_fill(inputs.advantages > 0, config.tau_pos)
    return -inputs.advantages * torch.sigmoid(tau * (inputs.ratio - 1)) * 4 / tau, {}


@register_policy_loss("geo_mean")
def geo_mean(inputs: PolicyInputs, config: ActorConfig) -> TokenLoss:
    log_ratio = inputs.log_ratio
    sign = inputs.advantages.sign()
    bounded = log_ratio.clamp(-config.clip_ratio_low, config.clip_ratio_high)
    ratio = inputs.response_mean(sign * torch.minimum(sign * log_ratio, sign * bounded)).exp()
    clipped = bounded != log_ratio
    metrics = {"pg_clipfrac": clipped & (sign > 0), "pg_clipfrac_lower": clipped & (sign < 0)}
    return -inputs.response_mean(inputs.advantages) * ratio, metrics


@register_policy_loss("gpg")
def gpg(inputs: PolicyInputs, config: ActorConfig) -> TokenLoss:
    return -inputs.advantages * inputs.log_probs, {}


@register_policy_loss("clip_cov")
def clip_cov(inputs: PolicyInputs, config: ActorConfig) -> TokenLoss:
    loss, _ = _pessimistic(inputs.ratio, inputs.advantages, config)
    return loss * ~inputs["chosen"], {"pg_clipfrac": inputs["chosen"]}


@register_policy_loss("kl_cov")
def kl_cov(inputs: PolicyInputs, config: ActorConfig) -> TokenLoss:
    gap = inputs.log_ratio.abs()
    return -inputs.advantages * inputs.ratio + config.policy_loss.ppo_kl_coef * gap * inputs["chosen"], {"ppo_kl": gap}


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip_range: float) -> TokenLoss:
    plain = (values - returns).square()
    clipped = (values.clamp(old_values - clip_range, old_values + clip_range) - returns).square()
    return 0.5 * torch.maximum(plain, clipped), {"vf_clipfrac": clipped > plain}
