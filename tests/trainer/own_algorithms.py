"""A user's estimator and loss, for `actor_rollout_ref.model.external_lib`."""

from typing import Annotated

from pydantic import Field

from verl_lite import register_adv_est, register_policy_loss


@register_adv_est("raw_score")
def raw_score(inputs, config):
    return inputs.scores


@register_policy_loss("doubled")
def doubled(inputs, config):
    return -2 * inputs.advantages * inputs.log_probs, {"confidence": inputs.log_probs.exp()}


@register_adv_est("curious", needs=["entropy", "ref_log_probs"])
def curious(inputs, config, bonus: Annotated[float, Field(ge=0)] = 0.5, scale=1.0):
    surprise = inputs["entropy"].row_sums() - inputs["ref_log_probs"].row_sums()
    return scale * (inputs["words"] + bonus * surprise + (inputs["data_source"] == "copy"))


@register_policy_loss("weighted", needs=["entropy", "ref_log_probs", "words", "level"])
def weighted(inputs, config, beta: float):
    drift = inputs.log_probs - inputs["ref_log_probs"]
    loss = -inputs.advantages * inputs.log_probs * inputs["level"] - beta * inputs["words"] * inputs["entropy"]
    return loss + drift.square(), {"drift": drift.abs()}
