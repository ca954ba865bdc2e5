"""The rules of docs/batch-sizes.md: everything that has to divide, or to fit."""

from collections.abc import Iterator
from math import gcd, isqrt, lcm

from verl_lite.config.keys import value_of
from verl_lite.config.plan import (
    REWARD_MODEL,
    ROLLOUT,
    ceil_div,
    expert_keys,
    passes_in_use,
    plan_pass,
    world_is_known,
)
from verl_lite.config.schema import Config
from verl_lite.config.violations import Violation, violation

TRAIN_BATCH = "data.train_batch_size"


def parallel_sizes(config: Config) -> Iterator[Violation]:
    passes = passes_in_use(config)
    keys = [*dict.fromkeys(one.ulysses for one in passes.values() if one.ulysses)]
    keys += dict.fromkeys(f"{fsdp}.fsdp_size" for _, fsdp in expert_keys(config).values())
    world = config.trainer.world_size
    for key in keys:
        size = value_of(config, key)
        if size == 0 or size < -1:
            yield violation(key, f"{size} is neither positive nor -1 (all ranks).", -1)
        elif world_is_known(config) and world % size:
            reason = f"{size} does not divide {_ranks(config)}: {world} % {size} = {world % size}."
            yield violation(key, reason, *_neighbours(size, _divisors(world)))


def expert_parallel_sizes(config: Config) -> Iterator[Violation]:
    if not world_is_known(config):
        return
    for key, fsdp in dict(expert_keys(config).values()).items():
        size = value_of(config, key)
        shards = value_of(config, fsdp).shards(config.trainer.world_size)
        if shards % size:
            ranks = _ranks(config) if shards == config.trainer.world_size else f"{fsdp}.fsdp_size={shards}"
            reason = f"{size} does not divide {ranks}: {shards} % {size} = {shards % size}."
            yield violation(key, reason, *_neighbours(size, _divisors(shards)))


def tensor_parallel_size(config: Config) -> Iterator[Violation]:
    rollout = config.actor_rollout_ref.rollout
    (nodes, per_node) = config.rollout_layout
    size = rollout.tensor_model_parallel_size
    world = nodes * per_node
    ranks = _ranks(config)
    is_known = world_is_known(config)
    if config.trainer.v1.is_separate:
        ranks = f"the rollout's {world} ranks ({ROLLOUT}.nnodes={nodes} x {ROLLOUT}.n_gpus_per_node={per_node})"
        is_known = is_known or bool(rollout.n_gpus_per_node)
    if is_known and world % size:
        reason = f"{size} does not divide {ranks}: {world} % {size} = {world % size}."
        yield violation(f"{ROLLOUT}.tensor_model_parallel_size", reason, *_neighbours(size, _divisors(world)))


def mini_batches(config: Config) -> Iterator[Violation]:
    if config.only_evaluates:
        return
    batch = config.data.train_batch_size
    n = config.actor_rollout_ref.rollout.n
    ranks_by_key = {
        keys.mini: plan_pass(config, keys).data_parallel if world_is_known(config) else 1
        for keys in passes_in_use(config).values()
        if keys.mini
    }
    # The critic's size follows the actor's, so a suggested size has to suit both.
    unit = lcm(*(ranks // gcd(ranks, n) for ranks in ranks_by_key.values()))
    for key, ranks in ranks_by_key.items():
        mini = value_of(config, key)
        reason = _mini_batch_fault(config, mini, ranks)
        if reason:
            valid = [size for size in _divisors(batch) if size % unit == 0]
            if valid:
                yield violation(key, reason, *_neighbours(mini, valid))
            else:
                reason += f" No size works unless {TRAIN_BATCH}={batch} becomes a multiple of {unit}."
                fixes = [
                    {TRAIN_BATCH: size} | dict.fromkeys(ranks_by_key, gcd(size, _multiples(mini, unit)[0]))
                    for size in _multiples(batch, unit)
                ]
                yield Violation(key, reason, fixes)
                return


def _mini_batch_fault(config: Config, mini: int, ranks: int) -> str | None:
    batch = config.data.train_batch_size
    n = config.actor_rollout_ref.rollout.n
    if mini > batch:
        return f"{mini} is larger than {TRAIN_BATCH}={batch}."
    if batch % mini:
        return f"{mini} does not divide {TRAIN_BATCH}={batch}: {batch} % {mini} = {batch % mini}."
    if mini * n % ranks:
        return (
            f"{mini} prompts x {ROLLOUT}.n={n} are {mini * n} sequences, which do not divide over "
            f"{ranks} data-parallel ranks: {mini * n} % {ranks} = {mini * n % ranks}."
        )
    return None


def micro_batches(config: Config) -> Iterator[Violation]:
    for keys in dict.fromkeys(passes_in_use(config).values()):
        local_key = f"{keys.micro}_per_gpu"
        size = value_of(config, keys.micro)
        local_size = value_of(config, local_key)
        if local_size is not None and local_size < 1:
            yield violation(local_key, f"{local_size} is not positive.", 1, None)
        if size is None:
            continue
        # `parallel_sizes` holds the Ulysses size to a divisor of the world size, so one test covers both.
        unit = config.trainer.world_size
        divisor = _ranks(config)
        if not world_is_known(config):
            unit = plan_pass(config, keys).sequence_parallel
            divisor = f"{keys.ulysses}={unit}"
        if local_size is not None:
            yield violation(keys.micro, f"it is {size} while {local_key} is {local_size}; set only one.", None)
        elif size < 1:
            yield violation(keys.micro, f"{size} is not positive.", unit, None)
        elif size % unit:
            reason = f"{size} sequences do not divide over {divisor}: {size} % {unit} = {size % unit}."
            fixes = violation(keys.micro, reason, *_multiples(size, unit)).fixes
            yield Violation(keys.micro, reason, [*fixes, {keys.micro: None, local_key: ceil_div(size, unit)}])


def token_budgets(config: Config) -> Iterator[Violation]:
    for name, keys in passes_in_use(config).items():
        if config.only_evaluates and name != "reward_model":
            continue
        plan = plan_pass(config, keys)
        longest = config.max_sequence_length
        source = config.length_keys
        limit = config.reward.reward_model.max_length
        if name == "reward_model" and limit and limit < longest:
            longest = limit
            source = f"{REWARD_MODEL}.max_length"
        if plan.max_tokens is not None and plan.max_tokens < longest:
            budget = f"{value_of(config, keys.budget)} tokens x Ulysses size {plan.sequence_parallel}"
            reason = f"{budget} = {plan.max_tokens} cannot hold the longest sequence, {longest} ({source})."
            yield violation(keys.budget, reason, ceil_div(longest, plan.sequence_parallel))


def _ranks(config: Config) -> str:
    trainer = config.trainer
    per_node = trainer.n_gpus_per_node or 1
    return f"the world size {trainer.world_size} (trainer.nnodes={trainer.nnodes} x trainer.n_gpus_per_node={per_node})"


def _divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, min(isqrt(number), 100_000) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _multiples(value: int, unit: int) -> list[int]:
    below = value // unit * unit
    return _neighbours(value, [size for size in (below, below + unit) if size > 0])


def _neighbours(value: int, ascending: list[int]) -> list[int]:
    """The valid values on either side of `value`, the nearer first."""
    sides = [size for size in ascending if size <= value][-1:] + [size for size in ascending if size > value][:1]
    return sorted(sides, key=lambda size: abs(size - value))
