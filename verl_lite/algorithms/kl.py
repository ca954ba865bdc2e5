"""Per-token estimates of the KL from the reference, and the controller of its weight in the reward."""

from torch import Tensor

from verl_lite.config.schema import KlControlConfig


def kl_estimate(log_probs: Tensor, ref_log_probs: Tensor, kind: str) -> Tensor:
    """A name that ends in `+` has the named value and the gradient of `mse`, which is unbiased."""
    gap = log_probs - ref_log_probs
    match kind:
        case "kl" | "k1":
            return gap
        case "abs":
            return gap.abs()
        case "mse" | "k2":
            return 0.5 * gap.square()
        case "low_var_kl" | "k3":
            gap = gap.clamp(-20, 20)
            return ((-gap).exp() + gap - 1).clamp(-10, 10)
        case _ if kind.endswith("+"):
            squared = kl_estimate(log_probs, ref_log_probs, "mse")
            return squared - squared.detach() + kl_estimate(log_probs, ref_log_probs, kind[:-1]).detach()
    raise ValueError(f"Unknown KL type {kind!r}")


def next_kl_coef(coef: float, measured_kl: float, responses: int, config: KlControlConfig) -> float:
    """The proportional controller of Ziegler et al. 2019."""
    if config.type == "fixed":
        return coef
    error = min(max(measured_kl / config.target_kl - 1, -0.2), 0.2)
    return coef * (1 + error * responses / config.horizon)
