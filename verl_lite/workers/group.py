"""Which roles a config needs, and the worker group that holds them."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from verl_lite.config.plan import make_plan
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup
from verl_lite.registry import policy_losses
from verl_lite.workers.actor import Actor
from verl_lite.workers.critic import Critic
from verl_lite.workers.frozen import Reference, RewardModel
from verl_lite.workers.rollout import Rollout

# glibc would return each large tensor to the kernel and fault its pages in again, a quarter of a CPU step.
# Huge pages make the faults that remain, and reading the weights, cheaper. Without its caches of small blocks, the
# offcuts of an aligned allocation join it again when it is freed; with them, the next tensor of that size does not fit.
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


def start_workers(config: Config) -> RayWorkerGroup:
    """Processes with no roles yet. `config` must have been through the pre-flight, which settles its `auto` values."""
    trainer = config.trainer
    malloc = {name: os.environ.get(name, value) for name, value in TUNED_MALLOC.items()}
    return RayWorkerGroup(
        {},
        nodes=trainer.nnodes,
        workers_per_node=trainer.world_size // trainer.nnodes,
        device=trainer.device,
        watchdog=config.watchdog,
        env=(malloc if trainer.device == "cpu" else {}) | config.env_vars,
    )


def roles_of(config: Config) -> dict[str, tuple[Callable[[], Any], int]]:
    """Each role's factory and how many ranks share its rows, in the order in which they are built."""
    passes = make_plan(config).passes
    actor = partial(Actor, policy_loss=policy_losses[config.actor_rollout_ref.actor.policy_loss.loss_mode])
    models: dict[str, Callable[[Config], Any]] = {
        "actor": actor,
        "ref": Reference,
        "critic": Critic,
        "reward_model": RewardModel,
    }
    roles: dict[str, tuple[Callable[[], Any], int]] = {
        name: (partial(role, config), passes[name].sequence_parallel) for name, role in models.items() if name in passes
    }
    # The rollout comes last, so that vLLM sees the memory that the others leave.
    return roles | {"rollout": (partial(Rollout, config), config.actor_rollout_ref.rollout.tensor_model_parallel_size)}
