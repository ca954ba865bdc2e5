"""Estimates a device's memory during an update, and on CUDA chooses the settings that the user left open to fit it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import psutil
import torch

from verl_lite.config.keys import is_set, value_of
from verl_lite.config.plan import REF, REWARD_MODEL, ROLLOUT, ceil_div, make_plan, passes_in_use
from verl_lite.config.roles import ACTOR, FsdpConfig
from verl_lite.config.schema import Config
from verl_lite.engine.heads import LOGITS_IN_A_CHUNK
from verl_lite.engine.logits import CHUNKS_KEPT
from verl_lite.engine.memory import GIB
from verl_lite.engine.traits import head_size, kv_heads
from verl_lite.preflight.inputs import Inputs
from verl_lite.preflight.models import ModelFacts

log = logging.getLogger("verl_lite")
Choices = dict[str, Any]
# The rest is for the CUDA context, NCCL's buffers and fragmentation.
USABLE = 0.85
BUDGETS = (32768, 24576, 16384, 12288, 8192, 6144, 4096, 2048, 1024)
# Below this many tokens, a micro-batch leaves a GPU idle. That costs more than recomputing or gathering again.
EFFICIENT_BUDGET = 4096


@dataclass(frozen=True)
class _Role:
    """`passes` are named as in the batch plan. A trained role's update is the first."""

    name: str
    model: ModelFacts
    fsdp: str
    passes: tuple[str, ...]
    trained_parameters: int = 0
    recompute: str | None = None


def device_bytes(config: Config) -> int | None:
    """It is None where the workers get GPUs that the driver cannot see."""
    if config.trainer.device == "cpu":
        return psutil.virtual_memory().total // config.most_workers_on_a_node
    sizes = (torch.cuda.get_device_properties(index).total_memory for index in range(torch.cuda.device_count()))
    return min(sizes, default=None)


def estimate_memory(config: Config, inputs: Inputs, present: int | None) -> float:
    """GiB on one device, roughly. It warns where that is more than the `present` bytes."""
    needed = max(_peak(config, inputs, role, present or 0) for role in _roles(config, inputs))
    is_colocated = not config.trainer.v1.is_separate
    if not is_colocated:  # These are two devices, and each holds a bucket during the sync.
        needed = max(
            needed, max(_resident(config, inputs, 0), _rollout_weights(config, inputs)) + _bucket(config, inputs)
        )
    elif config.actor_rollout_ref.rollout.free_cache_engine and not _keeps_rollout_weights(config):
        needed = max(needed, _resident(config, inputs, 0) + _rollout_weights(config, inputs))
    if present and needed > present:
        log.warning(
            f"This run may not fit: it needs an estimated {needed / GIB:.0f} GiB a device, "
            f"and has {present / GIB:.0f}. Use more devices or actor_rollout_ref.model.lora_rank, lower "
            f"{ACTOR}.ppo_max_token_len_per_gpu or the micro-batch size, or set param_offload on the other roles."
        )
    rollout = config.actor_rollout_ref.rollout
    shares_a_gpu = is_colocated and config.trainer.device == "cuda"
    if present and rollout.name == "vllm" and shares_a_gpu and rollout.free_cache_engine:
        resident, share = _resident(config, inputs, 0), rollout.gpu_memory_utilization * present
        needed = max(needed, resident + share)
        if resident + share > present:
            log.warning(
                f"vLLM may not fit: the training state keeps an estimated {resident / GIB:.0f} GiB of each "
                f"{present / GIB:.0f} GiB GPU, and vLLM asks for {share / GIB:.0f}. Lower {ROLLOUT}."
                f"gpu_memory_utilization, or set {ACTOR}.fsdp_config.optimizer_offload and param_offload."
            )
    return needed / GIB


def choose_for_memory(config: Config, inputs: Inputs, present: int, earlier: Choices) -> Choices:
    """For each role, the fastest settings that fit. Those of an `earlier` attempt stay for as long as they fit."""
    chosen: Choices = {}
    # The reference and the teachers share their keys, so the largest of them chooses last.
    for role in sorted(_roles(config, inputs), key=lambda one: one.model.parameters * bool(inputs.teachers)):
        if role.model.why_not_packed and role.name != "reward_model":
            continue  # The estimate does not cover what recurrent layers keep.
        options = sorted(_options(config, role), key=lambda option: not option.items() <= earlier.items())
        # All that fit count as equal, so the first of them wins. Where none fits, the smallest does.
        needs = [max(USABLE * present, _peak(config.with_values(one), inputs, role, present)) for one in options]
        chosen |= options[needs.index(min(needs))]
    return chosen


def activation_bytes(model_config: Any, width: int) -> int:
    """What one plain layer keeps of a token for the backward pass. A compiled layer keeps less."""
    hidden = model_config.hidden_size
    inner = getattr(model_config, "intermediate_size", None) or 4 * hidden
    if experts := getattr(model_config, "num_experts_per_tok", None):
        inner = max(inner, experts * (getattr(model_config, "moe_intermediate_size", inner) + hidden))
    heads = 0
    if hasattr(model_config, "num_attention_heads"):
        heads = (model_config.num_attention_heads + kv_heads(model_config)) * head_size(model_config)
    return (20 * hidden + 6 * heads + 4 * inner) * width


def _options(config: Config, role: _Role) -> Iterator[Choices]:
    """Every combination of this role's open settings, the fastest first."""
    plan, keys, longest = make_plan(config).passes, passes_in_use(config), config.max_sequence_length
    shortest = {
        keys[name].budget: ceil_div(longest, plan[name].sequence_parallel)
        for name in role.passes
        if role.name != "reward_model" and plan[name].max_tokens and not is_set(config, keys[name].budget)
    }
    switches: dict[str, tuple[bool, ...]] = {}
    if role.recompute and not is_set(config, role.recompute):
        switches[role.recompute] = (False, True)
    if value_of(config, f"{role.fsdp}.keep_gathered") is None:
        switches[f"{role.fsdp}.keep_gathered"] = (True, False)
    if config.trainer.world_size == 1:  # Its gathered weights are only a bf16 copy, so they are the last thing to go.
        switches = dict(reversed(switches.items()))
    efficient = [budget for budget in BUDGETS if budget >= EFFICIENT_BUDGET]
    for budgets in (efficient, BUDGETS[len(efficient) :]):
        for *values, budget in product(*switches.values(), budgets):
            yield dict(zip(switches, values, strict=True)) | {
                key: max(budget, least) for key, least in shortest.items()
            }


def _roles(config: Config, inputs: Inputs) -> list[_Role]:
    lora, actor = config.actor_rollout_ref.reference_is_the_actor, inputs.actor
    passes = ("actor", "log_prob", *(["ref"] if config.uses_reference and lora else []))
    recompute = "actor_rollout_ref.model.enable_gradient_checkpointing"
    roles = [_Role("actor", actor, f"{ACTOR}.fsdp_config", passes, actor.trained_parameters, recompute)]
    if config.uses_reference and not lora:
        roles.append(_Role("ref", inputs.reference or actor, f"{REF}.fsdp_config", ("ref",)))
    roles += [_Role("teacher", teacher, f"{REF}.fsdp_config", ("teacher",)) for teacher in inputs.teachers.values()]
    if critic := inputs.critic:
        recompute = "critic.model.enable_gradient_checkpointing"
        roles.append(_Role("critic", critic, "critic.fsdp", ("critic", "values"), critic.parameters, recompute))
    if inputs.reward_model:
        roles.append(_Role("reward_model", inputs.reward_model.model, f"{REWARD_MODEL}.fsdp", ("reward_model",)))
    return roles


def _peak(config: Config, inputs: Inputs, role: _Role, present: int) -> float:
    """While this role runs its largest micro-batch."""
    if config.trainer.val_only and role.name != "reward_model":  # Validation only generates and scores.
        return _resident(config, inputs, present, role)
    fsdp, width, world = value_of(config, role.fsdp), _width(config), config.trainer.world_size
    own = role.trained_parameters * 4 / _shards(config, fsdp)  # The gradients.
    stays_as_stored = world == 1 and (width == 4 or not role.trained_parameters)
    if (world == 1 if fsdp.keep_gathered is None else fsdp.keep_gathered) and not stays_as_stored:
        own += role.model.parameters * width + (role.trained_parameters * 4 if world > 1 else 0)

    plan, model = make_plan(config).passes[role.passes[0]], role.model.config
    tokens = min(plan.rows_per_rank, plan.max_rows or plan.rows_per_rank) * config.max_sequence_length
    tokens = min(tokens, plan.max_tokens or tokens) // plan.sequence_parallel
    per_token = 2 * activation_bytes(model, width)
    if role.recompute:
        kept = model.hidden_size * width if value_of(config, role.recompute) else activation_bytes(model, width)
        per_token += model.num_hidden_layers * kept
    logits = min(tokens * model.vocab_size, CHUNKS_KEPT * LOGITS_IN_A_CHUNK[config.trainer.device]) * (width + 2)
    return _resident(config, inputs, present, role) + own + tokens * per_token + logits


def _resident(config: Config, inputs: Inputs, present: int, running: _Role | None = None) -> float:
    """Weights, AdamW's two moments, and what the rollout keeps while others run."""
    rollout, total = config.actor_rollout_ref.rollout, 0.0
    for role in _roles(config, inputs):
        fsdp, stays = value_of(config, role.fsdp), config.trainer.device == "cpu" or role == running
        weights = role.model.parameters * (4 if role.trained_parameters else _width(config))
        total += (stays or not fsdp.param_offload) * weights / _shards(config, fsdp)
        total += (stays or not fsdp.optimizer_offload) * role.trained_parameters * 8 / _shards(config, fsdp)
    if config.trainer.v1.is_separate:
        return total
    if not rollout.free_cache_engine:
        share = rollout.gpu_memory_utilization * present if config.trainer.device == "cuda" else 0
        return total + max(share, _rollout_weights(config, inputs))
    return total + _keeps_rollout_weights(config) * _rollout_weights(config, inputs)


def _keeps_rollout_weights(config: Config) -> bool:
    """The built-in engine's CUDA graphs hold their addresses."""
    rollout = config.actor_rollout_ref.rollout
    return config.trainer.device == "cuda" and rollout.name == "hf" and not rollout.enforce_eager


def _rollout_weights(config: Config, inputs: Inputs) -> float:
    return inputs.actor.parameters * _width(config) / config.actor_rollout_ref.rollout.tensor_model_parallel_size


def _bucket(config: Config, inputs: Inputs) -> float:
    megabytes = config.actor_rollout_ref.rollout.checkpoint_engine.update_weights_bucket_megabytes
    return min(megabytes * 2**20, inputs.actor.parameters * _width(config))


def _shards(config: Config, fsdp: FsdpConfig) -> int:
    return fsdp.fsdp_size if 0 < fsdp.fsdp_size < config.trainer.world_size else config.trainer.world_size


def _width(config: Config) -> int:
    return 2 if config.trainer.precision == "bf16" else 4
