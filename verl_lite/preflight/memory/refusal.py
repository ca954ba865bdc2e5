"""Refuses a run that cannot fit its GPUs, and finds the keys with which it would."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.util import find_spec

import psutil

from verl_lite.attention.traits import head_splits
from verl_lite.config.keys import is_set, value_of
from verl_lite.config.plan import ROLLOUT, ceil_div, make_plan, passes_in_use
from verl_lite.config.roles import ACTOR
from verl_lite.config.rules import find_violations
from verl_lite.config.schema import Config
from verl_lite.config.violations import as_overrides
from verl_lite.devices.memory import GIB
from verl_lite.errors import ClusterError
from verl_lite.preflight.memory.choices import (
    EFFICIENT_BUDGET,
    LARGEST_SHARE,
    SHARE,
    Choices,
    choose_for_memory,
    largest_share,
)
from verl_lite.preflight.memory.estimate import GENERATION, SYNC, Estimate, roles_of
from verl_lite.run.context import Inputs

log = logging.getLogger("verl_lite")
# Above this share of a GPU, the CUDA context and fragmentation may not have enough.
TIGHT = 0.93
# What is advised leaves more than that.
ROOMY = 0.9
PHASES = {
    "actor": "the actor's update",
    "log_prob": "the actor's log-probs",
    "ref": "the reference's log-probs",
    "teacher": "a teacher's log-probs",
    "critic": "the critic's update",
    "values": "the critic's values",
    "reward_model": "the reward model's pass",
    GENERATION: GENERATION,
    SYNC: SYNC,
}
JUDGES_SHARE = "reward.reward_model.rollout.gpu_memory_utilization"
MOST_NODES = 64
TRY_ANYWAY = "The estimate takes every sequence at its longest. To try anyway, set trainer.check_memory=false."


@dataclass(frozen=True)
class Hardware:
    """The bytes of the smallest GPU, and of a node's host memory. With `chooses`, the open settings follow the GPU."""

    device: int
    host: int
    chooses: bool = True


def check_memory(config: Config, inputs: Inputs, hardware: Hardware) -> None:
    """`config` is the user's, with nothing chosen yet."""
    problem = _problem(config, inputs, hardware, TIGHT)
    if problem is None:
        return
    fixes = "\n     or  ".join(map(as_overrides, _fixes(config, inputs, hardware)))
    advice = f"\n    use  {fixes}" if fixes else "\nUse more GPUs, or a smaller model."
    estimate = _estimate(config, inputs, hardware)
    generates = not config.sft.enable
    if generates and config.actor_rollout_ref.rollout.name == "hf" and estimate.rollout_weights > hardware.device / 2:
        advice += (
            "\nThe built-in rollout holds a whole model on each GPU. vLLM can spread it over several: "
            f'pip install ".[vllm]", and set {ROLLOUT}.name=vllm and {ROLLOUT}.tensor_model_parallel_size.'
        )
    certain = _problem(config, inputs, hardware, 1.0)
    if certain and config.trainer.check_memory:
        raise ClusterError(f"The run does not fit. {certain}{advice}\n{TRY_ANYWAY}")
    log.warning(f"The run may not fit. {problem}{advice}")


def check_memory_on_cpu(estimate: Estimate) -> None:
    """Only the weights and moments are certain here, since a host also has swap and a page cache to give up."""
    if estimate.peak <= estimate.present:
        return
    problem = (
        f"By estimate, each worker needs {_gib(estimate.peak)} and has {_gib(estimate.present)}. Set "
        f"actor_rollout_ref.model.lora_rank, lower {ACTOR}.ppo_max_token_len_per_gpu, or use a smaller model."
    )
    is_certain = estimate.training_state() > estimate.present + psutil.swap_memory().total
    if is_certain and estimate.config.trainer.check_memory:
        raise ClusterError(f"The run does not fit. {problem}\n{TRY_ANYWAY}")
    log.warning(f"The run may not fit. {problem}")


def _estimate(config: Config, inputs: Inputs, hardware: Hardware) -> Estimate:
    chosen = choose_for_memory(config, inputs, hardware.device, {}) if hardware.chooses else {}
    return Estimate(config.with_values(chosen), inputs, hardware.device)


def _problem(config: Config, inputs: Inputs, hardware: Hardware, usable: float) -> str | None:
    estimate = _estimate(config, inputs, hardware)
    phase = max(estimate.phases, key=estimate.phases.__getitem__)
    if estimate.peak > usable * hardware.device:
        return (
            f"By estimate, {PHASES[phase]} needs {_gib(estimate.peak)} of a GPU that has {_gib(hardware.device)}. "
            f"Weights and optimizer state keep {_gib(estimate.training_state())} of it between phases."
        )
    if estimate.smallest_engine > estimate.share and not (estimate.rollout.kv_cache_gb or config.sft.enable):
        return (
            f"The rollout has no room for a KV cache. With its weights it needs {_gib(estimate.smallest_engine)}, and "
            f"its share of a GPU is {_gib(estimate.share)} (gpu_memory_utilization="
            f"{estimate.rollout.gpu_memory_utilization})."
        )
    given_cache = (estimate.rollout.kv_cache_gb or 0) * GIB
    if estimate.rollout.name == "vllm" and 0 < given_cache < estimate.sequence_bytes:
        return f"vLLM needs {estimate.sequence_bytes / GIB:.2f} GiB for one sequence, which is more than kv_cache_gb."
    judges_share = config.reward.reward_model.rollout.gpu_memory_utilization * hardware.device
    judge_needs = estimate.judge_engine(inputs.judge.model) if inputs.judge else 0
    if judge_needs > judges_share:
        return (
            f"The judge has no room for a KV cache. With its weights it needs {_gib(judge_needs)}, and "
            f"{JUDGES_SHARE} gives it {_gib(judges_share)}."
        )
    offloaded = estimate.offloaded() * (config.trainer.n_gpus_per_node or 1)
    if offloaded > usable * hardware.host:
        return f"Offload needs {_gib(offloaded)} of host memory on each node, and a node has {_gib(hardware.host)}."
    return None


def _fixes(config: Config, inputs: Inputs, hardware: Hardware) -> list[Choices]:
    """Alternatives, each of which passes this check: on these GPUs, and on more nodes."""
    fixes = []
    fix = _fewest_changes(config, inputs, hardware)
    if fix:
        fixes.append(fix)
    for nodes in range(config.trainer.nnodes + 1, MOST_NODES + 1) if config.trainer.world_size > 1 else ():
        if nodes & (nodes - 1) == 0 and _fits(config, {"trainer.nnodes": nodes}, inputs, hardware):
            return [*fixes, {"trainer.nnodes": nodes}]
    return fixes


def _fewest_changes(config: Config, inputs: Inputs, hardware: Hardware) -> Choices | None:
    """Adds savings until the run fits, and then takes back each that the later ones have made needless."""
    taken: list[Choices] = []

    def fix_of(savings: list[Choices]) -> Choices:
        fix = {key: value for saving in savings for key, value in saving.items()}
        if fix.get(SHARE) == "largest":  # It depends on what the others offload.
            del fix[SHARE]
            fix[SHARE] = largest_share(Estimate(config.with_values(fix), inputs, hardware.device))
        return {key: value for key, value in fix.items() if value != value_of(config, key) or not is_set(config, key)}

    for saving in _savings(config, inputs):
        taken.append(saving)
        if _fits(config, fix_of(taken), inputs, hardware):
            break
    else:
        return None
    for saving in taken[-2::-1]:
        others = [other for other in taken if other is not saving]
        if _fits(config, fix_of(others), inputs, hardware):
            taken = others
    return fix_of(taken)


def _fits(config: Config, fix: Choices, inputs: Inputs, hardware: Hardware) -> bool:
    changed = config.with_values(fix)
    return not any(find_violations(changed)) and _problem(changed, inputs, hardware, ROOMY) is None


def _savings(config: Config, inputs: Inputs) -> Iterator[Choices]:
    """Each way to need less, the cheapest in time first."""
    roles = roles_of(config, inputs)
    trained = [role for role in roles if role.is_trained]
    if config.trainer.v1.is_separate:
        yield {f"{ROLLOUT}.standalone_gpu_memory_utilization": LARGEST_SHARE}
    else:
        yield {f"{ROLLOUT}.free_cache_engine": True}
        yield {SHARE: "largest"}
    if inputs.judge:
        yield {JUDGES_SHARE: LARGEST_SHARE}
    if config.actor_rollout_ref.rollout.kv_cache_gb:
        yield {f"{ROLLOUT}.kv_cache_gb": None}
    yield {f"{ROLLOUT}.max_num_seqs": min(256, config.actor_rollout_ref.rollout.max_num_seqs)}
    for role in roles:
        yield {f"{role.fsdp}.keep_gathered": False}
        yield {f"{role.fsdp}.reshard_after_forward": True}
    for role in trained:
        yield {str(role.recompute): True}
    yield from _smaller_micro_batches(config)
    for role in roles:
        yield {f"{role.fsdp}.fsdp_size": -1}
        if not role.is_trained:
            yield {f"{role.fsdp}.param_offload": True}
    yield from _wider_engines(config, inputs)
    for option in ("optimizer_offload", "param_offload"):
        for role in trained:
            yield {f"{role.fsdp}.{option}": True}
    yield {f"{ROLLOUT}.enforce_eager": True}
    yield from _longer_sequences(config, inputs)
    for role in roles:
        yield {f"{role.fsdp}.offload_policy": True}


def _smaller_micro_batches(config: Config) -> Iterator[Choices]:
    plan = make_plan(config).passes
    for name, keys in passes_in_use(config).items():
        budget = max(EFFICIENT_BUDGET, ceil_div(config.max_sequence_length, plan[name].sequence_parallel))
        yield {keys.budget: budget} | ({keys.dynamic: True} if plan[name].max_rows else {})


def _wider_engines(config: Config, inputs: Inputs) -> Iterator[Choices]:
    """A later size replaces an earlier one."""
    if config.actor_rollout_ref.rollout.name == "vllm" or find_spec("vllm"):
        for size in _head_splits(inputs, config.rollout_layout[1]):
            if size > config.actor_rollout_ref.rollout.tensor_model_parallel_size:
                yield {f"{ROLLOUT}.name": "vllm", f"{ROLLOUT}.tensor_model_parallel_size": size}


def _longer_sequences(config: Config, inputs: Inputs) -> Iterator[Choices]:
    """Ulysses, where one sequence alone is more than an efficient budget."""
    passes = [keys for keys in passes_in_use(config).values() if keys.ulysses]
    for size in [] if inputs.actor.why_not_packed else _head_splits(inputs, config.trainer.n_gpus_per_node or 1):
        budget = ceil_div(config.max_sequence_length, size)
        if size > config.actor_rollout_ref.actor.ulysses_sequence_parallel_size and budget >= EFFICIENT_BUDGET:
            yield {str(keys.ulysses): size for keys in passes} | {keys.budget: budget for keys in passes}


def _head_splits(inputs: Inputs, ranks: int) -> list[int]:
    return [size for size in head_splits(inputs.actor.config) if ranks % size == 0]


def _gib(nbytes: float) -> str:
    return f"{nbytes / GIB:.1f} GiB"
