"""Checks models against the config from their config.json alone."""

import contextlib
import hashlib
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, GenerationConfig

from verl_lite.config.plan import make_plan, passes_in_use
from verl_lite.config.roles import ModelConfig, PretrainedConfig
from verl_lite.config.schema import Config
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.engine import lora
from verl_lite.engine.loading import kv_heads, load_model_config
from verl_lite.engine.parity import unpackable_layers
from verl_lite.errors import ModelError

WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
SAMPLED_BYTES = 1 << 20


@dataclass(frozen=True)
class ModelFacts:
    """`fingerprint` tells models apart for resuming: a hub name, or a hash that survives moving the folder."""

    source: PretrainedConfig
    config: Any
    parameters: int
    trained_shapes: dict[str, tuple[int, ...]]
    fingerprint: str

    @property
    def trained_parameters(self) -> int:
        return sum(map(math.prod, self.trained_shapes.values()))

    @property
    def context(self) -> int | None:
        """Scaled rotary positions reach beyond the length that the config states."""
        length = getattr(self.config, "max_position_embeddings", None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        if length and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
            return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
        return length


def inspect_model(source: PretrainedConfig, key: str) -> ModelFacts:
    path = source.path
    if not os.path.isdir(path) and (os.path.isabs(path) or path.count("/") > 1):
        raise ModelError(f"{key}: there is no model folder at {path}. Give a folder, or a hub name like owner/model.")
    auto_class = AutoModelForCausalLM if isinstance(source, ModelConfig) else AutoModelForSequenceClassification
    try:
        config = load_model_config(source)
        with torch.device("meta"):
            model = auto_class.from_config(config, trust_remote_code=source.trust_remote_code)
        parameters = sum(weight.numel() for weight in model.parameters())
        if isinstance(source, ModelConfig) and source.uses_lora:
            lora.add_adapter(model, source, weights=False)
    except (Exception, SystemExit) as error:  # The hub, transformers, peft and a model's own code share no class.
        reason = str(error).strip().split("\nModel type should be")[0]
        raise ModelError(f"{key}={path} cannot be used: {reason}") from error
    if hasattr(config, "vision_config") or getattr(config, "quantization_config", None):
        raise ModelError(f"{key}={path} is a multimodal or quantized model; verl_lite trains plain text models.")
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters() if weight.requires_grad}
    return ModelFacts(source, config, parameters, shapes, _fingerprint(path, key))


def _fingerprint(path: str, key: str) -> str:
    if not os.path.isdir(path):
        return path
    files = next(filter(None, (sorted(Path(path).glob(pattern)) for pattern in WEIGHT_FILES)), None)
    if files is None:
        raise ModelError(f"{key}={path} holds no weights ({' or '.join(WEIGHT_FILES)}).")
    digest = hashlib.sha256()
    for file in files:
        with file.open("rb") as weights:
            for quarter in range(4):
                weights.seek(file.stat().st_size * quarter // 4)
                digest.update(weights.read(SAMPLED_BYTES))
    return digest.hexdigest()


def stop_tokens(model: ModelFacts, tokenizer: Any) -> tuple[int, ...]:
    """Chat models have several, and each of the three places may lack some."""
    places = [model.config, tokenizer]
    with contextlib.suppress(OSError):
        places.append(GenerationConfig.from_pretrained(model.source.path))
    found = [getattr(place, "eos_token_id", None) for place in places]
    return tuple(sorted({token for ids in found if ids is not None for token in (ids if type(ids) is list else [ids])}))


def check_models(
    config: Config, actor: ModelFacts, critic: ModelFacts | None, tokenizer: Any, frozen: list[tuple[str, ModelFacts]]
) -> None:
    """`frozen` has the reference and each teacher, with the name of its pass."""
    problems: list[str | None] = []
    plan = make_plan(config)
    world, passes = plan.world_size, plan.passes
    for role, model in [("actor", actor), ("critic", critic), *frozen]:
        if model and role in passes and (size := passes[role].sequence_parallel) > 1:
            key = str(passes_in_use(config)[role].ulysses)
            if kinds := unpackable_layers(model.config):
                problems.append(f"{key}={size} cannot work: the model has {', '.join(sorted(kinds))} layers. Use 1.")
            else:
                problems.append(_head_problem(model, key, size, world))
    if (size := config.actor_rollout_ref.rollout.tensor_model_parallel_size) > 1:
        ranks = plan.rollout.world_size
        problems.append(_head_problem(actor, "actor_rollout_ref.rollout.tensor_model_parallel_size", size, ranks))
    for model in filter(None, [actor, critic, *(model for _, model in frozen)]):
        problems.append(_context_problem(config, model))
        if len(tokenizer) > model.config.vocab_size:
            problems.append(
                f"The tokenizer has {len(tokenizer)} tokens, but {model.source.path} has {model.config.vocab_size}."
            )
    if critic and critic.source.path != actor.source.path:
        problems.append(_vocabulary_problem(critic, tokenizer))
    if found := list(dict.fromkeys(filter(None, problems))):
        raise ModelError("The model does not fit the config:\n" + "\n".join(f"- {problem}" for problem in found))


def _head_problem(model: ModelFacts, key: str, size: int, world: int) -> str | None:
    heads, kv = model.config.num_attention_heads, kv_heads(model.config)
    fitting = [n for n in range(1, heads + 1) if heads % n == 0 and (kv % n == 0 or n % kv == 0)]
    if size in fitting:
        return None
    usable = [n for n in fitting if world % n == 0]
    return (
        f"{key}={size}: the model has {heads} attention heads and {kv} KV heads. The size must divide {heads}, and "
        f"must divide {kv} or be a multiple of it. Sizes that work on {world} ranks: {', '.join(map(str, usable))}.\n"
        f"    {key}={min(usable, key=lambda n: abs(n - size))}"
    )


def _context_problem(config: Config, model: ModelFacts) -> str | None:
    if model.context is None or config.max_sequence_length <= model.context:
        return None
    return (
        f"data.max_prompt_length + data.max_response_length = {config.data.max_prompt_length} + "
        f"{config.data.max_response_length} = {config.max_sequence_length}, but the context of {model.source.path} "
        f"is {model.context} tokens."
    )


def _vocabulary_problem(critic: ModelFacts, tokenizer: Any) -> str | None:
    try:
        vocabulary = load_tokenizer(critic.source.path, critic.source.trust_remote_code).get_vocab()
    except ModelError:
        return None  # A critic may come without a tokenizer. Its vocabulary's size has been checked.
    added = tokenizer.get_added_vocab()
    if all(vocabulary.get(token) == number for token, number in tokenizer.get_vocab().items() if token not in added):
        return None
    return f"The critic {critic.source.path} has another vocabulary than the actor, but reads the actor's token ids."
