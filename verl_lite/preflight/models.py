"""Checks models against the config from their config.json alone."""

import contextlib
import hashlib
import os
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig

from verl_lite.attention.traits import head_splits, kv_heads
from verl_lite.config.keys import value_of
from verl_lite.config.plan import expert_keys, make_plan, passes_in_use
from verl_lite.config.roles import ACTOR, CriticModelConfig, ModelConfig, PretrainedConfig, Towers
from verl_lite.config.schema import Config
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.engine.experts import routers_of
from verl_lite.engine.heads import ClassifierHead, PolicyHead, ValueHead
from verl_lite.engine.parity import why_never_packed
from verl_lite.errors import ModelError
from verl_lite.models import lora
from verl_lite.models.facts import ModelFacts
from verl_lite.models.loading import empty_model, load_model_config, quantization_of
from verl_lite.models.multimodal import is_multimodal, without_towers
from verl_lite.models.overrides import ignored_overrides
from verl_lite.models.quantized import format_of
from verl_lite.models.rope import LengthRule
from verl_lite.models.sizes import ModelSizes
from verl_lite.models.trainable import choose_trained_weights
from verl_lite.models.vision import why_no_pictures
from verl_lite.models.weight_files import files_by_tensor
from verl_lite.preflight.model_types import why_not_causal

WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
SAMPLED_BYTES = 1 << 20
TOWER_REMARKS = {
    "removed": "only its language model is trained, and an export gets the other towers unchanged",
    "frozen": "it is shown pictures, and its vision tower is frozen",
    "trained": "it is shown pictures, and its vision tower is not frozen",
}
PADDING_COSTS = (
    "training computes a prompt again for each response, with no compiled layers or sequence parallelism, "
    "and the built-in rollout has no CUDA graphs"
)


def inspect_model(source: PretrainedConfig, key: str, towers: Towers = "removed") -> ModelFacts:
    path = source.path
    if not os.path.isdir(path) and (os.path.isabs(path) or path.count("/") > 1):
        raise ModelError(f"{key}: there is no model folder at {path}. Give a folder, or a hub name like owner/model.")
    head = {ModelConfig: PolicyHead, CriticModelConfig: ValueHead}.get(type(source), ClassifierHead)
    try:
        config = load_model_config(source)
        remarks = list[str | None]()
        quantization = quantization_of(source)
        if quantization:
            remarks.append(f"its {format_of(quantization)} weights are dequantized, so it takes a plain model's memory")
        reason = None if head is ClassifierHead else why_not_causal(config)
        if reason:
            raise ValueError(reason)
        with torch.device("meta"):
            model = empty_model(head.auto_class, config, source.trust_remote_code)
        if towers == "removed":
            without_towers(model)
        elif why_no_pictures(model):
            raise ValueError(f"the run has pictures, but {why_no_pictures(model)}.")
        if source.override_config:
            _check_overrides(source, model)
        if is_multimodal(config):
            remarks.append(TOWER_REMARKS[towers])
        parameters = sum(weight.numel() for weight in model.parameters())
        if choose_trained_weights(model, source, towers):
            remarks.append(lora.describe_experts(model))
    except (Exception, SystemExit) as error:  # The hub, transformers, peft and a model's own code share no class.
        reason = str(error).strip().split("\nModel type should be")[0]
        raise ModelError(f"{key}={path} cannot be used: {reason}") from error
    shapes = {name: tuple(weight.shape) for name, weight in model.named_parameters() if weight.requires_grad}
    return ModelFacts(
        source,
        config,
        parameters,
        ModelSizes.of(model),
        shapes,
        _fingerprint(path, key),
        why_never_packed(model),
        bool(routers_of(model)),
        model.is_backend_compatible(),
        tuple(filter(None, remarks)),
    )


def _check_overrides(source: PretrainedConfig, model: Any) -> None:
    stored = load_model_config(source.model_copy(update={"override_config": {}}))
    ignored = list(ignored_overrides(stored, source.override_config, model, "override_config."))
    if ignored:
        raise ValueError("these values would not reach the model.\n" + "\n".join(f"- {line}" for line in ignored))


def describe_path(model: ModelFacts) -> str:
    """The workers try it on the real weights, and say so if they have to take a slower one."""
    if not model.why_not_packed:
        return "packed, the fastest: no padding, and each prompt is computed once for its responses"
    return f"padded batches, because {model.why_not_packed}: {PADDING_COSTS}"


def _fingerprint(path: str, key: str) -> str:
    if not os.path.isdir(path):
        return path
    files = next(filter(None, (sorted(Path(path).glob(pattern)) for pattern in WEIGHT_FILES)), None)
    if files is None:  # An index may give its files any names.
        files = [Path(path, name) for name in sorted(set(files_by_tensor(path).values()))]
    missing = [name for name in set(files_by_tensor(path).values()) if not Path(path, name).is_file()]
    if missing:
        raise ModelError(f"{key}={path} lacks {', '.join(sorted(missing)[:3])}, which its index names.")
    if not files:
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
    world = plan.world_size
    passes = plan.passes
    for role, model in [("actor", actor), ("critic", critic), *frozen]:
        size = passes[role].sequence_parallel if role in passes else 1
        if model and size > 1:
            key = str(passes_in_use(config)[role].ulysses)
            if model.why_not_packed:
                problems.append(f"{key}={size} cannot work for this model, because {model.why_not_packed}. Use 1.")
            else:
                problems.append(_head_problem(model, key, size, world))
    size = config.actor_rollout_ref.rollout.tensor_model_parallel_size
    if size > 1:
        ranks = plan.rollout.world_size
        problems.append(_head_problem(actor, "actor_rollout_ref.rollout.tensor_model_parallel_size", size, ranks))
    for role, model in [("actor", actor), ("critic", critic), *frozen]:
        if model and role in expert_keys(config):
            problems.append(expert_problem(config, role, model))
    for model in filter(None, [actor, critic, *(model for _, model in frozen)]):
        problems.append(_context_problem(config, model) or _rope_problem(config, model))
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
    found = list(dict.fromkeys(filter(None, problems)))
    if found:
        raise ModelError("The model does not fit the config:\n" + "\n".join(f"- {problem}" for problem in found))


def _head_problem(model: ModelFacts, key: str, size: int, world: int) -> str | None:
    heads = model.config.num_attention_heads
    kv = kv_heads(model.config)
    fitting = head_splits(model.config)
    if size in fitting:
        return None
    linear_heads = getattr(model.config, "linear_num_key_heads", None)
    linear = f", and must divide its {linear_heads} linear heads" if linear_heads else ""
    usable = [n for n in fitting if world % n == 0]
    return (
        f"{key}={size}: the model has {heads} attention heads and {kv} KV heads. The size must divide {heads}, and "
        f"must divide {kv} or be a multiple of it{linear}. "
        f"Sizes that work on {world} ranks: {', '.join(map(str, usable))}.\n"
        f"    {key}={min(usable, key=lambda n: abs(n - size))}"
    )


def expert_problem(config: Config, role: str, model: ModelFacts) -> str | None:
    key, _ = expert_keys(config)[role]
    size = value_of(config, key)
    experts = model.sizes.experts
    if experts and experts.count % size:
        usable = ", ".join(str(one) for one in range(1, size + 1) if experts.count % one == 0)
        return f"{key}={size} does not divide the {experts.count} experts of {model.source.path}. These do: {usable}."
    # The reference's size follows the actor's, and may be that of a dense model.
    if size > 1 and not experts and role not in ("ref", "teacher"):
        return f"{key}={size}, but {model.source.path} has no experts that can be spread. Use 1."
    return None


def _context_problem(config: Config, model: ModelFacts) -> str | None:
    if model.context is None or config.max_sequence_length <= model.context:
        return None
    if config.sft.enable:
        return f"{config.length_keys}, but the context of {model.source.path} is {model.context} tokens."
    return (
        f"data.max_prompt_length + data.max_response_length = {config.data.max_prompt_length} + "
        f"{config.data.max_response_length} = {config.max_sequence_length}, but the context of {model.source.path} "
        f"is {model.context} tokens."
    )


def _rope_problem(config: Config, model: ModelFacts) -> str | None:
    rule = LengthRule.of(model.config)
    if rule is None or config.max_sequence_length <= rule.threshold or not model.why_not_packed:
        return None
    return (
        f"Beyond {rule.threshold} tokens, the rotary positions of {model.source.path} depend on a sequence's length. "
        f"Only the packed path keeps that apart for each sequence, and {model.why_not_packed}. Lower "
        "data.max_prompt_length or data.max_response_length."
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
