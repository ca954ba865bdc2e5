"""The per-token loss that pulls the policy toward a teacher."""

from dataclasses import replace

from torch import Tensor

from verl_lite.algorithms.kl import kl_estimate
from verl_lite.algorithms.losses import PolicyInputs, vanilla
from verl_lite.config.distillation import TOP_K, DistillationLossConfig
from verl_lite.config.roles import ActorConfig


def distillation_terms(inputs: PolicyInputs, config: DistillationLossConfig) -> tuple[Tensor, Tensor]:
    """The term that is minimised, and the divergence from the teacher that it comes from."""
    teacher = inputs["teacher_log_probs"]
    if config.loss_mode == TOP_K:
        student = inputs["log_probs_at"]
        if config.log_prob_min_clamp is not None:
            student = student.clamp(min=config.log_prob_min_clamp)
            teacher = teacher.clamp(min=config.log_prob_min_clamp)
        divergence = (teacher.exp() * (teacher - student)).sum(-1).clamp(min=0)  # A partial sum can be negative.
    else:
        divergence = kl_estimate(inputs.log_probs, teacher, config.loss_mode)
    bound = config.loss_max_clamp
    term = divergence.clamp(-bound, bound) if bound else divergence
    if config.use_policy_gradient:
        clip = ActorConfig(clip_ratio_low=config.clip_ratio_low, clip_ratio_high=config.clip_ratio_high)
        term, _ = vanilla(replace(inputs, advantages=-term.detach()), clip)
    return term, divergence
