"""What a checkpoint must know of the run's model and data."""

import hashlib
import json
from typing import Any

from verl_lite.run.checkpoints import Contents
from verl_lite.run.context import RunContext


def checkpoint_contents(context: RunContext) -> Contents:
    inputs = context.inputs
    return Contents(
        identity=_identity(context),
        tokenizer=inputs.tokenizer,
        chosen=context.chosen,
        estimated_bytes=_estimated_bytes(context),
        train=inputs.train,
        taught_stop_tokens=inputs.taught_stop_tokens,
    )


def _estimated_bytes(context: RunContext) -> int:
    """Each trained weight and its two moments, in fp32. An export holds the weights once more."""
    actor = context.inputs.actor.trained_parameters
    critic = context.inputs.critic.parameters if context.inputs.critic else 0
    exports = "hf_model" in context.config.actor_rollout_ref.actor.checkpoint.save_contents
    exports = exports or context.config.sft.enable
    return 4 * (3 * (actor + critic) + (actor if exports else 0))


def _identity(context: RunContext) -> dict[str, dict[str, str]]:
    config = context.config
    inputs = context.inputs

    def entry(fingerprint: Any, shown: str) -> dict[str, str]:
        digest = hashlib.sha256(json.dumps(fingerprint).encode()).hexdigest()
        return {"fingerprint": digest, "shown": f"{shown} [{digest[:8]}]"}

    model = config.actor_rollout_ref.model
    shapes = sorted(inputs.actor.trained_shapes.values())
    trained = f"a LoRA adapter of {len(shapes)} tensors" if model.uses_lora else f"all {len(shapes)} tensors"
    files = list(config.data.sources) or config.data.train_files
    identity = {
        "model": entry(inputs.actor.fingerprint, model.path),
        "trained weights": entry([shapes, model.lora_rank and float(model.lora_alpha)], trained),
        "dataset": entry(inputs.train.fingerprint, f"{len(inputs.train)} prompts from {files}"),
    }
    if inputs.critic:
        identity["critic"] = entry(inputs.critic.fingerprint, config.critic.model.path)
    return identity
