"""A user's estimator and loss, for `actor_rollout_ref.model.external_lib`."""

from verl_lite import register_adv_est, register_policy_loss


@register_adv_est("raw_score")
def raw_score(inputs, config):
    return inputs.scores


@register_policy_loss("doubled")
def doubled(inputs, config):
    return -2 * inputs.advantages * inputs.log_probs, {"confidence": inputs.log_probs.exp()}
