"""Finds what vLLM would refuse, or compute otherwise than the trainer, before any worker starts."""

import logging

from verl_lite.config.plan import ROLLOUT
from verl_lite.config.schema import Config
from verl_lite.errors import ModelError
from verl_lite.models.facts import ModelFacts
from verl_lite.models.rope import LengthRule

log = logging.getLogger("verl_lite")
# vLLM refuses a higher temperature, and silently raises a lower one.
LOWEST_TEMPERATURE = 0.01
HIGHEST_TEMPERATURE = 2.0


def settle_engine(config: Config, actor: ModelFacts, is_given: bool) -> Config:
    """Where the user left the choice open, the built-in engine takes what vLLM cannot."""
    rollout = config.actor_rollout_ref.rollout
    reason = why_not_vllm(config, actor) if rollout.name == "vllm" else None
    if reason is None:
        return config
    if is_given or rollout.tensor_model_parallel_size > 1:
        raise ModelError(f"{ROLLOUT}.name=vllm cannot work: {reason}. Set {ROLLOUT}.name=hf.")
    log.info(f"The rollout is the built-in one, because {reason}.")
    return config.with_values({f"{ROLLOUT}.name": "hf"})


def why_not_vllm(config: Config, actor: ModelFacts) -> str | None:
    rollout = config.actor_rollout_ref.rollout
    for key, sampling in (("temperature", rollout), ("val_kwargs.temperature", rollout.val_kwargs)):
        if not (sampling.greedy or LOWEST_TEMPERATURE <= sampling.temperature <= HIGHEST_TEMPERATURE):
            limits = f"from {LOWEST_TEMPERATURE:g} to {HIGHEST_TEMPERATURE:g}"
            return f"vLLM takes temperatures {limits}, and {ROLLOUT}.{key} is {sampling.temperature:g}"
    context = rollout.max_model_len or config.max_sequence_length
    if actor.context and context > actor.context:
        return f"{ROLLOUT}.max_model_len={context} is more than the model's context of {actor.context}"
    rule = LengthRule.of(actor.config)
    if rule and rule.is_dynamic:
        return "vLLM gives every sequence the longest one's frequencies under dynamic RoPE, where the model does not"
    if rule and context > rule.threshold:
        return f"with a context over {rule.threshold}, vLLM gives short sequences longrope's long frequencies too"
    architectures = actor.whole_config.architectures or []
    if architectures and not (actor.fits_vllms_backend or _has_own_implementation(architectures)):
        return f"vLLM does not implement {architectures[0]}"
    return None


def _has_own_implementation(architectures: list[str]) -> bool:
    """Importing vLLM takes many seconds, so only a model that its Transformers backend cannot run comes here."""
    from vllm import ModelRegistry

    return not set(architectures).isdisjoint(ModelRegistry.get_supported_archs())
