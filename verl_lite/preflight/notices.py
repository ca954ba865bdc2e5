"""Settings that work, and are probably not what was meant. Each notice names the key that changes it."""

from collections.abc import Iterator

from verl_lite.config.plan import ROLLOUT
from verl_lite.config.schema import Config


def likely_mistakes(config: Config) -> Iterator[str]:
    sampling = config.actor_rollout_ref.rollout.val_kwargs
    if config.data.val_files and sampling.greedy and (sampling.n > 1 or sampling.do_sample):
        keys = ["do_sample=true"] * (not sampling.do_sample) + ["temperature=1.0"] * (not sampling.temperature)
        equal = f", so a prompt's {sampling.n} answers will be equal" if sampling.n > 1 else ""
        remedy = " ".join(f"{ROLLOUT}.val_kwargs.{key}" for key in keys)
        yield f"Validation decodes greedily{equal}. To sample, set {remedy}."


def describe_reference(config: Config) -> str | None:
    model = config.actor_rollout_ref.model
    if not (config.uses_reference and model.lora_adapter_path):
        return None
    return (
        "the base model without lora_adapter_path, so the KL term pulls away from that adapter; "
        "to stay near it, merge it with `verl-lite export` and train the merged model"
    )
