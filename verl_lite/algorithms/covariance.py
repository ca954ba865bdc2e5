"""The tokens that `clip_cov` and `kl_cov` (Cui et al. 2025) single out. They are chosen over a whole mini-batch."""

import numpy as np

from verl_lite.config.roles import ActorConfig

COVARIANCE_LOSSES = ("clip_cov", "kl_cov")


def choose_tokens(
    log_probs: np.ndarray,
    old_log_probs: np.ndarray,
    advantages: np.ndarray,
    config: ActorConfig,
    rng: np.random.Generator,
) -> np.ndarray:
    settings = config.policy_loss
    chosen = np.zeros(len(log_probs), bool)
    if not len(chosen):
        return chosen
    covariance = (advantages - advantages.mean(dtype=float)) * (log_probs - log_probs.mean(dtype=float))
    if settings.loss_mode == "kl_cov":
        share = settings.kl_cov_ratio
        ranked = np.argsort(-covariance, kind="stable")
    else:
        ratio = np.exp(log_probs - old_log_probs)
        is_clipped = advantages * ratio > advantages * ratio.clip(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
        is_open = ~is_clipped & (covariance > settings.clip_cov_lb) & (covariance < settings.clip_cov_ub)
        order = rng.permutation(len(chosen))  # All tokens are shuffled, so that one at a bound moves no other.
        share = settings.clip_cov_ratio
        ranked = order[is_open[order]]
    chosen[ranked[: max(1, int(share * len(chosen)))]] = True
    return chosen
