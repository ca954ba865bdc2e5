"""The actor's whole loss on one micro-batch: the policy's term, entropy, KL, distillation and the routers' term."""

from collections.abc import Callable
from functools import partial

from torch import Tensor

from verl_lite.algorithms.distillation import distillation_terms
from verl_lite.algorithms.kl import kl_estimate
from verl_lite.algorithms.losses import PolicyInputs, TokenLoss
from verl_lite.config.roles import ActorConfig
from verl_lite.config.schema import Config
from verl_lite.engine.engine import Tensors
from verl_lite.workers.role import row_sums

PolicyLoss = Callable[[PolicyInputs, ActorConfig], TokenLoss]
# A column that the policy loss has asked for has this before its name, so that it hides none of the trainer's.
LOSS_INPUT = "input:"


class ActorLoss:
    """Each term has a value for every token. The driver's weights turn their sum into the mini-batch's mean."""

    def __init__(self, config: Config, policy_loss: PolicyLoss) -> None:
        self._settings = config.actor_rollout_ref.actor
        self._distillation = config.distillation
        self._policy_loss = partial(policy_loss, **self._settings.policy_loss.loss_kwargs)

    def __call__(self, outputs: Tensors, columns: Tensors) -> tuple[Tensor, Tensors]:
        """The loss, and each row's sums of the terms and diagnostics."""
        settings = self._settings
        inputs = _policy_inputs(outputs, columns)
        weight = columns["loss_weight"][inputs.row]
        importance = columns.get("importance_weights", 1.0)

        policy_term, diagnostics = self._policy_loss(inputs, settings)
        terms = {"pg_loss": policy_term * importance * columns["policy_weight"][inputs.row]}
        total = terms["pg_loss"]

        if settings.entropy_coeff:
            total = total - settings.entropy_coeff * outputs["entropy"] * weight
        if settings.use_kl_loss:
            terms["kl_loss"] = kl_estimate(inputs.log_probs, columns["ref_log_probs"], settings.kl_loss_type) * weight
            total = total + settings.kl_loss_coef * terms["kl_loss"]
        if self._distillation.enabled:
            loss = self._distillation.distillation_loss
            term, diagnostics["distillation/kl"] = distillation_terms(inputs, loss)
            if loss.use_policy_gradient:
                term = term * importance
            term = term * weight
            terms["distillation/loss"] = term
            total = term if self._distillation.is_alone else total + loss.distillation_loss_coef * term
        if "router_aux_loss" in outputs:
            terms["router_aux_loss"] = outputs["router_aux_loss"] * weight
            total = total + settings.router_aux_loss_coef * terms["router_aux_loss"]

        statistics = terms | {"ppo_kl": -inputs.log_ratio} | diagnostics
        return (total * inputs.mask).sum(), row_sums(statistics, columns)


def _policy_inputs(outputs: Tensors, columns: Tensors) -> PolicyInputs:
    log_probs = outputs["log_probs"]
    # In a step's only update, the policy has not moved yet, so the driver sends no old log-probs.
    old_log_probs = columns.get("old_log_probs", log_probs.detach())
    asked_for = {name.removeprefix(LOSS_INPUT): one for name, one in columns.items() if name.startswith(LOSS_INPUT)}
    return PolicyInputs(
        log_probs=log_probs,
        old_log_probs=old_log_probs,
        advantages=columns["advantages"],
        mask=columns["loss_mask"].to(log_probs.dtype),
        row=columns["row"],
        rows=len(columns["prefix"]),
        named=columns | outputs | {"old_log_probs": old_log_probs} | asked_for,
    )
