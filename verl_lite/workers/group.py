"""Starts the worker groups, and builds the trainer's roles on one."""

import os
from collections.abc import Callable
from functools import partial

from verl_lite.config.plan import Plan
from verl_lite.config.schema import Config
from verl_lite.controller import RayWorkerGroup, cluster
from verl_lite.registry import policy_losses
from verl_lite.workers.actor import Actor
from verl_lite.workers.critic import Critic
from verl_lite.workers.frozen import Reference, RewardModel, Teachers
from verl_lite.workers.judge import JudgeRollout, JudgeWeights
from verl_lite.workers.process import prepare_process
from verl_lite.workers.role import ModelRole, TrainedRole

# glibc would return each large tensor to the kernel and fault its pages in again, a quarter of a CPU step.
# Huge pages make the faults that remain, and reading the weights, cheaper. Without its caches of small blocks, the
# offcuts of an aligned allocation join it again when it is freed; with them, the next tensor of that size does not fit.
TUNED_MALLOC = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}


def start_workers(config: Config, beside: RayWorkerGroup | None = None) -> RayWorkerGroup:
    """The trainer's processes, with no roles yet, or the rollout's own `beside` them. No value may still be `auto`."""
    trainer = config.trainer
    rollout_nodes, rollout_workers = config.rollout_layout
    env = {}
    if trainer.device == "cpu":
        env = {name: os.environ.get(name, value) for name, value in TUNED_MALLOC.items()}
    if trainer.v1.is_separate:
        cluster.connect(max(trainer.nnodes, rollout_nodes))
        if not (cluster.joins_a_cluster() or os.environ.get("OMP_NUM_THREADS")):  # Both groups share these cores.
            env["OMP_NUM_THREADS"] = str(max(1, cluster.usable_cpus() // (trainer.world_size + rollout_workers)))
    return RayWorkerGroup(
        {},
        nodes=rollout_nodes if beside else trainer.nnodes,
        workers_per_node=rollout_workers if beside else trainer.world_size // trainer.nnodes,
        device=trainer.device,
        watchdog=config.watchdog,
        env=env | config.env_vars,
        name="rollout" if beside else None,
        beside=beside,
        set_up=partial(prepare_process, trainer.device, config.actor_rollout_ref.model.external_lib),
    )


def model_roles(config: Config, plan: Plan) -> dict[str, Callable[[], ModelRole]]:
    """The factory of each role that the run needs, in the order in which they are built."""
    reinforces = config.algorithm.rollout_correction.reinforces
    loss = "gpg" if reinforces else config.actor_rollout_ref.actor.policy_loss.loss_mode
    roles: dict[str, Callable[[], ModelRole]] = {
        "actor": partial(Actor, config, plan, policy_losses[loss]),
        "ref": partial(Reference, config, plan),
        "teacher": partial(Teachers, config, plan),
        "critic": partial(Critic, config, plan),
        "reward_model": partial(JudgeWeights if config.reward.reward_model.judges else RewardModel, config, plan),
    }
    return {name: factory for name, factory in roles.items() if name in plan.passes}


class Models:
    """The trainer's roles, each behind a handle with its own methods. Asking for one that is not in use is an error."""

    def __init__(self, config: Config, plan: Plan, group: RayWorkerGroup) -> None:
        self.group = group
        self._has_critic = config.uses_critic
        for name, factory in model_roles(config, plan).items():
            group.add_role(name, factory, plan.passes[name].sequence_parallel)
        if config.reward.reward_model.judges:
            group.add_role("judge", partial(JudgeRollout, config, plan))

    @property
    def actor(self) -> Actor:
        return self.group.role("actor", Actor)

    @property
    def reference(self) -> Reference:
        return self.group.role("ref", Reference)

    @property
    def teachers(self) -> Teachers:
        return self.group.role("teacher", Teachers)

    @property
    def critic(self) -> Critic:
        return self.group.role("critic", Critic)

    @property
    def reward_model(self) -> RewardModel:
        return self.group.role("reward_model", RewardModel)

    @property
    def judge(self) -> JudgeRollout:
        return self.group.role("judge", JudgeRollout)

    @property
    def trained(self) -> dict[str, TrainedRole]:
        return {"actor": self.actor, "critic": self.critic} if self._has_critic else {"actor": self.actor}
