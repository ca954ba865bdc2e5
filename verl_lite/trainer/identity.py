"""What a checkpoint must know of the run's model and data."""

import hashlib
import json
from typing import Any

from verl_lite.preflight.context import RunContext
from verl_lite.run.checkpoints import Contents


def checkpoint_contents(context: RunContext) -> Contents:
    return Contents(_identity(context), context.inputs.tokenizer, context.chosen, _estimated_bytes(context))


def _estimated_bytes(context: RunContext) -> int:
    """Each trained weight and its two moments, in fp32. An export holds the weights once more."""
    actor, critic = context.inputs.actor.trained_parameters, context.inputs.critic
    exports = "hf_model" in context.config.actor_rollout_ref.actor.checkpoint.save_contents
    return 4 * ((3 + exports) * actor + 3 * (critic.parameters if critic else 0))


def _identity(context: RunContext) -> dict[str, dict[str, str]]:
    config, inputs = context.config, context.inputs

    def entry(fingerprint: Any, shown: str) -> dict[str, str]:
        digest = hashlib.sha256(json.dumps(fingerprint).encode()).hexdigest()
        return {"fingerprint": digest, "shown": f"{shown} [{digest[:8]}]"}

    model, shapes = config.actor_rollout_ref.model, sorted(inputs.actor.trained_shapes.values())
    trained = f"a LoRA adapter of {len(shapes)} tensors" if model.uses_lora else f"all {len(shapes)} tensors"
    identity = {
        "model": entry(inputs.actor.fingerprint, model.path),
        "trained weights": entry([shapes, model.lora_rank and float(model.lora_alpha)], trained),
        "dataset": entry(inputs.train.fingerprint, f"{len(inputs.train)} prompts from {config.data.train_files}"),
    }
    if inputs.critic:
        identity["critic"] = entry(inputs.critic.fingerprint, config.critic.model.path)
    return identity
