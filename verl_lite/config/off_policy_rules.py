"""The rules of docs/async.md: where the rollout runs, how stale it may be, and how that is corrected."""

from collections.abc import Iterator

from verl_lite.config.off_policy import CORRECTION, MODE
from verl_lite.config.plan import ROLLOUT, ceil_div, plan_rollout
from verl_lite.config.roles import ACTOR
from verl_lite.config.schema import Config
from verl_lite.config.violations import Violation, violation


def rollout_nodes(config: Config) -> Iterator[Violation]:
    nodes = config.actor_rollout_ref.rollout.nnodes
    mode = config.trainer.v1
    key = f"{ROLLOUT}.nnodes"
    if mode.is_separate and not nodes:
        yield violation(key, f"it is 0, but {MODE}=separate_async gives the rollout workers of its own.", 1)
    if nodes and not mode.is_separate:
        reason = f"it is {nodes}, but with {MODE}={mode.trainer_mode} the rollout runs on the trainer's workers."
        yield Violation(key, reason, [{MODE: "separate_async"}, {key: 0}])


def sync_interval(config: Config) -> Iterator[Violation]:
    mode = config.trainer.v1
    interval = mode.separate_async.parameter_sync_step
    if not (mode.is_separate and interval):
        return
    batch = config.data.train_batch_size
    mini = config.actor_rollout_ref.actor.ppo_mini_batch_size
    if interval * mini % batch:
        reason = (
            f"{interval} mini-batches of {ACTOR}.ppo_mini_batch_size={mini} are not a whole number of steps of "
            f"data.train_batch_size={batch}."
        )
        whole_steps = ceil_div(interval * mini, batch) * batch // mini
        yield violation("trainer.v1.separate_async.parameter_sync_step", reason, whole_steps, None)


def staleness(config: Config) -> Iterator[Violation]:
    plan = plan_rollout(config)
    if plan.max_age is not None and plan.max_age < plan.steps_between_syncs:
        reason = (
            f"{plan.max_age} cannot hold where trainer.v1.separate_async.parameter_sync_step leaves "
            f"{plan.steps_between_syncs} steps between two syncs."
        )
        yield violation("trainer.v1.sampler.max_off_policy_threshold", reason, plan.steps_between_syncs)


def correction(config: Config) -> Iterator[Violation]:
    settings = config.algorithm.rollout_correction
    loss = config.actor_rollout_ref.actor.policy_loss.loss_mode
    try:
        settings.rejection_rules()
    except ValueError as error:
        yield violation(f"{CORRECTION}.rollout_rs_threshold", f"{error}.")
    if settings.reinforces and loss != "vanilla":
        reason = f"reinforce would replace {ACTOR}.policy_loss.loss_mode={loss}."
        yield violation(f"{CORRECTION}.loss_type", reason, "ppo_clip")
