"""On CUDA, chooses the settings that the user left open to fit the GPU. None of them changes a result."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

from verl_lite.config.keys import is_set, value_of
from verl_lite.config.plan import ROLLOUT, ceil_div, make_plan, passes_in_use
from verl_lite.config.roles import ACTOR
from verl_lite.config.schema import Config
from verl_lite.models.facts import ModelFacts
from verl_lite.preflight.memory.estimate import Estimate, Role, roles_of
from verl_lite.rollout.hf.memory import row_bytes
from verl_lite.run.context import Inputs

Choices = dict[str, Any]
ROWS = f"{ROLLOUT}.max_num_seqs"
ACTORS_EXPERTS = f"{ACTOR}.expert_parallel_size"
SHARE = f"{ROLLOUT}.gpu_memory_utilization"
# The rest is for the CUDA context, NCCL's buffers and fragmentation. Generation's sizes vary less than training's.
USABLE_IN_TRAINING = 0.85
USABLE_IN_GENERATION = 0.9
LARGEST_SHARE = 0.85
SMALLEST_SHARE = 0.05
BUDGETS = (32768, 24576, 16384, 12288, 8192, 6144, 4096, 2048, 1024)
# Below this many tokens, a micro-batch leaves a GPU idle. That costs more than recomputing or gathering again.
EFFICIENT_BUDGET = 4096
# Beyond the first, a decode step costs in proportion to its rows, so more of them gain nothing.
ROW_COUNTS = (2048, 1536, 1024, 768, 512, 384, 256, 128, 64)
# The share of a GPU that a decode step's logits may take.
LOGITS_SHARE = 0.06
# Most responses end well before the limit. With more rows for each that fits, many would be preempted and recomputed.
ROWS_FOR_EACH_THAT_FITS = 4
USUAL_ROWS = 256


def choose_for_memory(config: Config, inputs: Inputs, present: int, earlier: Choices) -> Choices:
    """The rollout goes first, because what its CUDA graphs keep is not there for training."""
    chosen: Choices = {}
    if not config.sft.enable:
        chosen |= _choose_share(config, inputs, present)
        chosen |= _choose_rows(config.with_values(chosen), inputs, present)
    config = config.with_values(chosen)
    roles = list(roles_of(config, inputs))
    if inputs.teachers:  # The reference and the teachers share their keys, so the largest of them chooses last.
        roles.sort(key=lambda role: role.model.parameters)
    for role in roles:
        chosen |= _choose_with_experts(config, inputs, present, role, earlier)
    return chosen


def _choose_with_experts(config: Config, inputs: Inputs, present: int, role: Role, earlier: Choices) -> Choices:
    """Experts stay whole where a role can keep its weights gathered. Else they are spread as sends the least."""

    def others_at(size: Choices) -> Choices:
        if _is_recurrent(role.model) and role.name != "reward_model":  # The sums for such layers are too rough.
            return {}
        return _choose_for_role(config.with_values(size), inputs, present, role, earlier)

    key = role.expert_parallel
    experts = role.model.sizes.experts
    if not experts or is_set(config, key) or (role.name in ("ref", "teacher") and is_set(config, ACTORS_EXPERTS)):
        return others_at({})
    options = {1: others_at({})}
    fsdp = value_of(config.with_values(options[1]), role.fsdp)
    if fsdp.keeps_gathered(config.trainer.world_size) or role.name == "teacher":
        return options[1]
    # Tokens travel in every layer, with nothing to compute meanwhile, so they stay inside a node.
    largest = math.gcd(experts.count, fsdp.shards(config.trainer.world_size), config.trainer.n_gpus_per_node or 1)
    options |= {size: {key: size} | others_at({key: size}) for size in range(2, largest + 1) if largest % size == 0}

    def cost(option: Choices) -> tuple[float, float]:
        """The bytes by which it does not fit, and then those that it sends for each token."""
        estimate = Estimate(config.with_values(option), inputs, present)
        excess = max(estimate.passes_of(role).values()) - USABLE_IN_TRAINING * present
        tokens = make_plan(estimate.config).passes[role.passes[0]].max_tokens
        return max(0, excess), estimate.sent_bytes(role) / (tokens or 1)

    return min(options.values(), key=cost)


def _is_recurrent(model: ModelFacts) -> bool:
    return bool(model.why_not_packed or model.sizes.recurrent)


def largest_share(estimate: Estimate) -> float:
    """The share of a GPU that a colocated engine can have beside the training state."""
    free = USABLE_IN_GENERATION - estimate.training_state() / estimate.present
    return min(LARGEST_SHARE, max(SMALLEST_SHARE, math.floor(100 * free) / 100))


def _choose_share(config: Config, inputs: Inputs, present: int) -> Choices:
    """An engine that is never freed shares the GPU with the update, and only the user can weigh the two."""
    if is_set(config, SHARE) or config.trainer.v1.is_separate or not config.actor_rollout_ref.rollout.free_cache_engine:
        return {}
    return {SHARE: largest_share(Estimate(config, inputs, present))}


def _choose_rows(config: Config, inputs: Inputs, present: int) -> Choices:
    """The fewest that hold all of an engine's responses at once, or else the most for which there is room."""
    if is_set(config, ROWS) or _is_recurrent(inputs.actor):  # A recurrent layer's state takes memory for every row.
        return {}
    wanted = _responses_of_an_engine(config, inputs)
    enough = min((rows for rows in ROW_COUNTS if rows >= max(wanted, USUAL_ROWS)), default=ROW_COUNTS[0])
    for rows in ROW_COUNTS[ROW_COUNTS.index(enough) :]:
        estimate = Estimate(config.with_values({ROWS: rows}), inputs, present)
        given = estimate.rollout.kv_cache_gb
        cache = given * 2**30 if given else estimate.share - estimate.engine_without_cache
        logits_fit = rows * row_bytes(estimate.rollout, inputs.actor.config) <= LOGITS_SHARE * present
        cache_fits = rows <= USUAL_ROWS or rows * estimate.sequence_bytes <= ROWS_FOR_EACH_THAT_FITS * cache
        if logits_fit and cache_fits:
            break
    return {ROWS: rows}


def _responses_of_an_engine(config: Config, inputs: Inputs) -> int:
    plan = make_plan(config).rollout
    rollout = config.actor_rollout_ref.rollout
    prompts = (config.data.gen_batch_size or config.data.train_batch_size) + plan.prompts_ahead
    in_training = 0 if config.trainer.val_only else prompts * rollout.n
    return ceil_div(max(in_training, len(inputs.val) * rollout.val_kwargs.n), plan.engines)


def _choose_for_role(config: Config, inputs: Inputs, present: int, role: Role, earlier: Choices) -> Choices:
    """The fastest option that fits, or else the smallest. That of an `earlier` attempt stays for as long as it fits."""
    options = sorted(_options(config, role), key=lambda option: not option.items() <= earlier.items())
    needs = []
    for option in options:
        estimate = Estimate(config.with_values(option), inputs, present)
        needs.append(max(estimate.passes_of(role).values()))
        if needs[-1] <= USABLE_IN_TRAINING * present:
            return option
    # A small budget is slow, so it is not worth a gain within the estimate's own error.
    return next(option for option, needed in zip(options, needs, strict=True) if needed <= 1.01 * min(needs))


def _options(config: Config, role: Role) -> Iterator[Choices]:
    """Every combination of this role's open settings, the fastest first."""
    plan = make_plan(config).passes
    keys = passes_in_use(config)
    fsdp = value_of(config, role.fsdp)
    shortest = {
        keys[name].budget: ceil_div(config.max_sequence_length, plan[name].sequence_parallel)
        for name in role.passes
        if role.name != "reward_model" and plan[name].max_tokens and not is_set(config, keys[name].budget)
    }
    switches: dict[str, tuple[bool, ...]] = {}
    if role.recompute and not is_set(config, role.recompute):
        switches[role.recompute] = (False, True)
    if fsdp.keep_gathered is None and not fsdp.offload_policy:
        switches[f"{role.fsdp}.keep_gathered"] = (True, False)
    if config.trainer.world_size == 1:  # Its gathered weights are only a bf16 copy, so they are the last thing to go.
        switches = dict(reversed(switches.items()))
    efficient = [budget for budget in BUDGETS if budget >= EFFICIENT_BUDGET]
    for budgets in (efficient, BUDGETS[len(efficient) :]):
        for *values, budget in product(*switches.values(), budgets):
            option = dict(zip(switches, values, strict=True))
            yield option | {key: max(budget, least) for key, least in shortest.items()}
