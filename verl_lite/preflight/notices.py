"""Settings that work, and are probably not what was meant. Each notice names the key that changes it."""

from collections.abc import Iterator

from verl_lite.config.off_policy import CORRECTION
from verl_lite.config.plan import ROLLOUT
from verl_lite.config.schema import Config


def likely_mistakes(config: Config) -> Iterator[str]:
    sampling = config.actor_rollout_ref.rollout.val_kwargs
    if config.has_val_rows and sampling.greedy and (sampling.n > 1 or sampling.do_sample):
        keys = []
        if not sampling.do_sample:
            keys.append("do_sample=true")
        if not sampling.temperature:
            keys.append("temperature=1.0")
        equal = f", so a prompt's {sampling.n} answers will be equal" if sampling.n > 1 else ""
        remedy = " ".join(f"{ROLLOUT}.val_kwargs.{key}" for key in keys)
        yield f"Validation decodes greedily{equal}. To sample, set {remedy}."
    if any("\\n" in string for string in config.actor_rollout_ref.rollout.stop or ()):
        yield f"{ROLLOUT}.stop holds a backslash and an n, not a line break. In bash, write $'\\n' for one."
    if config.actor_rollout_ref.own_reference and not config.uses_reference:
        yield "actor_rollout_ref.ref.model.path is not used unless a KL term is on, such as actor.use_kl_loss."
    if any(one.model_path for one in config.distillation.teacher_models.values()) and not config.distillation.enabled:
        yield "distillation.teacher_models is not used unless distillation.enabled=true."
    mode = config.trainer.v1
    correction = config.algorithm.rollout_correction
    bound = mode.sampler.max_off_policy_threshold
    if bound and mode.batches_ahead > bound - 1:
        yield (
            f"Generation runs {bound - 1} batches ahead, not {mode.batches_ahead:g}, because more would be too stale. "
            "To allow them, raise trainer.v1.sampler.max_off_policy_threshold."
        )
    if correction.loss_type == "reinforce" and not correction.bypass_mode:
        yield f"{CORRECTION}.loss_type=reinforce is not used unless {CORRECTION}.bypass_mode=true."


def describe_reference(config: Config) -> str | None:
    model = config.actor_rollout_ref.model
    own = config.actor_rollout_ref.own_reference
    if config.uses_reference and own:
        return own.path
    if not (config.uses_reference and model.lora_adapter_path):
        return None
    return (
        "the base model without lora_adapter_path, so the KL term pulls away from that adapter; "
        "to stay near it, merge it with `verl-lite export` and train the merged model"
    )
