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
from verl_lite.config.roles import ACTOR, ModelConfig, PretrainedConfig
from verl_lite.config.schema import Config
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.engine import lora
from verl_lite.engine.experts import routers_of
from verl_lite.engine.loading import empty_model, load_model_config, quantization_of
from verl_lite.engine.multimodal import is_multimodal, without_towers
from verl_lite.engine.parity import why_never_packed
from verl_lite.engine.quantized import format_of
from verl_lite.engine.traits import kv_heads
from verl_lite.errors import ModelError

WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
SAMPLED_BYTES = 1 << 20
PADDING_COSTS = (
    "training computes a prompt again for each response, with no compiled layers or sequence parallelism, "
    "and the built-in rollout has no CUDA graphs"
)


@dataclass(frozen=True)
class ModelFacts:
    """`fingerprint` tells models apart for resuming: a hub name, or a hash that survives moving the folder.

    `config` is the language model's, and `whole_config` the checkpoint's. Only the language model's weights count.
    """

    source: PretrainedConfig
    whole_config: Any
    parameters: int
    trained_shapes: dict[str, tuple[int, ...]]
    fingerprint: str
    why_not_packed: str | None
    has_routers: bool
    remarks: tuple[str, ...]

    @property
    def config(self) -> Any:
        return self.whole_config.get_text_config()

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
        config, remarks = load_model_config(source), list[str | None]()
        if quantization := quantization_of(source):
            remarks.append(f"its {format_of(quantization)} weights are dequantized, so it takes a plain model's memory")
        with torch.device("meta"):
            model = without_towers(empty_model(auto_class, config, source.trust_remote_code))
        if is_multimodal(config):
            remarks.append("only its language model is trained, and an export gets the other towers unchanged")
        parameters = sum(weight.numel() for weight in model.parameters())
        if isinstance(source, ModelConfig) and source.uses_lora:
            lora.add_adapter(model, source, weights=False)
            remarks.append(lora.describe_experts(model))
    except (Exception, SystemExit) as error:  # The hub, transformers, peft and a model's own code share no class.
        reason = str(error).strip().split("\nModel type should be")[0]
        raise ModelError(f"{key}={path} cannot be used: {reason}") from error
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters() if weight.requires_grad}
    return ModelFacts(
        source,
        config,
        parameters,
        shapes,
        _fingerprint(path, key),
        why_never_packed(model),
        bool(routers_of(model)),
        tuple(filter(None, remarks)),
    )


def describe_path(model: ModelFacts) -> str:
    """The workers try it on the real weights, and say so if they have to take a slower one."""
    if not model.why_not_packed:
        return "packed, the fastest: no padding, and each prompt is computed once for its responses"
    return f"padded batches, because {model.why_not_packed}: {PADDING_COSTS}"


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
    """Chat models have several, and each place may lack some."""
    places = [model.whole_config, model.config, tokenizer]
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
            if model.why_not_packed:
                problems.append(f"{key}={size} cannot work for this model, because {model.why_not_packed}. Use 1.")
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
    if config.actor_rollout_ref.actor.router_aux_loss_coef and not actor.has_routers:
        problems.append(
            f"{ACTOR}.router_aux_loss_coef needs a mixture of experts whose routers report their choices, "
            f"and {actor.source.path} has none. Set it to 0."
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
