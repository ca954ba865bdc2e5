"""The batch plan: the one place where batch sizes are divided. Rules check it, `check` prints it, workers read it."""

from dataclasses import asdict, dataclass
from math import prod
from typing import Any

from verl_lite.config.keys import value_of
from verl_lite.config.off_policy import CORRECTION
from verl_lite.config.roles import ACTOR
from verl_lite.config.schema import Config

ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"
REWARD_MODEL = "reward.reward_model"


@dataclass(frozen=True)
class PassPlan:
    """How one kind of pass is spread over the ranks and cut into micro-batches. Exactly one of the limits is set."""

    sequence_parallel: int = 1
    data_parallel: int = 1
    max_rows: int | None = None
    max_tokens: int | None = None
    rows_per_rank: int = 1  # On average: ranks are balanced by tokens. For an update, this counts one mini-batch.


@dataclass(frozen=True)
class RolloutPlan:
    """Where generation runs, and how far ahead of training.

    Weights that v steps have trained are version v, and a sample's age at step s is s less its oldest version.
    So a fresh sample has the age 1. `max_age` is None where there is no bound.
    """

    is_separate: bool
    world_size: int
    engines: int
    prompts_ahead: int
    steps_between_syncs: int
    max_age: int | None
    drops_stale_groups: bool
    has_turns: bool = False

    @property
    def answers_early(self) -> bool:
        """Whether the engines report back before all requests have ended, because something waits for the first."""
        return self.prompts_ahead > 0 or self.has_turns

    @property
    def can_be_stale(self) -> bool:
        return self.prompts_ahead > 0 or self.steps_between_syncs > 1


@dataclass(frozen=True)
class Plan:
    """A step's sizes. `passes` has the ones in use: actor, log_prob, ref, teacher, critic, values, reward_model."""

    world_size: int
    prompts: int
    sequences: int
    actor_updates: int
    passes: dict[str, PassPlan]
    rollout: RolloutPlan
    critic_updates: int = 0


@dataclass(frozen=True)
class PassKeys:
    """The keys that size one pass. `micro` is the global form; `micro + "_per_gpu"` is the other."""

    micro: str
    dynamic: str
    budget: str
    ulysses: str | None
    mini: str | None = None
    fallback_micro: str | None = None


def _update_keys(role: str) -> PassKeys:
    return PassKeys(
        micro=f"{role}.ppo_micro_batch_size",
        dynamic=f"{role}.use_dynamic_bsz",
        budget=f"{role}.ppo_max_token_len_per_gpu",
        ulysses=f"{role}.ulysses_sequence_parallel_size",
        mini=f"{role}.ppo_mini_batch_size",
    )


def _log_prob_keys(role: str, model: str) -> PassKeys:
    return PassKeys(
        micro=f"{role}.log_prob_micro_batch_size",
        dynamic=f"{role}.log_prob_use_dynamic_bsz",
        budget=f"{role}.log_prob_max_token_len_per_gpu",
        ulysses=f"{model}.ulysses_sequence_parallel_size",
    )


def passes_in_use(config: Config) -> dict[str, PassKeys]:
    passes = {"actor": _update_keys(ACTOR), "log_prob": _log_prob_keys(ROLLOUT, ACTOR)}
    if config.uses_reference:
        model = ACTOR if config.actor_rollout_ref.reference_is_the_actor else REF
        passes["ref"] = _log_prob_keys(REF, model)
    if config.distillation.enabled:
        passes["teacher"] = _log_prob_keys(REF, REF)
    if config.uses_critic:
        critic = _update_keys("critic")
        passes["critic"] = critic
        passes["values"] = PassKeys(
            micro="critic.forward_micro_batch_size",
            dynamic=critic.dynamic,
            budget="critic.forward_max_token_len_per_gpu",
            ulysses=critic.ulysses,
            fallback_micro=critic.micro,
        )
    if config.reward.reward_model.enable:
        passes["reward_model"] = PassKeys(
            micro=f"{REWARD_MODEL}.micro_batch_size",
            dynamic=f"{REWARD_MODEL}.use_dynamic_bsz",
            budget=f"{REWARD_MODEL}.forward_max_token_len_per_gpu",
            ulysses=None,
        )
    return passes


def expert_keys(config: Config) -> dict[str, tuple[str, str]]:
    """For each role in use with a model of its own: the key of its expert-parallel size, and of its FSDP section."""
    sections = {"actor": f"{ACTOR}.fsdp_config", "critic": "critic.fsdp", "reward_model": f"{REWARD_MODEL}.fsdp"}
    sections["teacher"] = f"{REF}.fsdp_config"
    if not config.actor_rollout_ref.reference_is_the_actor:
        sections["ref"] = f"{REF}.fsdp_config"
    in_use = {name: sections[name] for name in passes_in_use(config) if name in sections}
    return {name: (f"{fsdp.rpartition('.')[0]}.expert_parallel_size", fsdp) for name, fsdp in in_use.items()}


def ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


def world_is_known(config: Config) -> bool:
    """False until the pre-flight has counted the GPUs."""
    return config.trainer.n_gpus_per_node is not None or config.trainer.device == "cpu"


def plan_pass(config: Config, keys: PassKeys) -> PassPlan:
    ulysses = value_of(config, keys.ulysses) if keys.ulysses else 1
    # The floors at 1, here and below, matter only while the world size is unknown.
    data_parallel = max(1, config.trainer.world_size // ulysses)
    prompts = value_of(config, keys.mini) if keys.mini else config.data.train_batch_size
    rows_per_rank = ceil_div(prompts * config.actor_rollout_ref.rollout.n, data_parallel)
    max_rows = None if value_of(config, keys.dynamic) else _micro_rows(config, keys, data_parallel)
    max_tokens = value_of(config, keys.budget) * ulysses if max_rows is None else None
    return PassPlan(ulysses, data_parallel, max_rows, max_tokens, rows_per_rank)


def _micro_rows(config: Config, keys: PassKeys, data_parallel: int) -> int | None:
    for key in filter(None, [keys.micro, keys.fallback_micro]):
        per_rank = value_of(config, f"{key}_per_gpu")
        if per_rank is not None:
            return per_rank
        overall = value_of(config, key)
        if overall is not None:
            return max(1, overall // data_parallel)
    return None


def plan_rollout(config: Config) -> RolloutPlan:
    mode = config.trainer.v1
    roles = config.actor_rollout_ref
    batch_size = config.data.train_batch_size
    world_size = prod(config.rollout_layout)

    max_age = mode.sampler.max_off_policy_threshold if mode.is_async else None
    prompts_ahead = round(mode.batches_ahead * batch_size)
    if max_age is not None:
        prompts_ahead = min(prompts_ahead, (max_age - 1) * batch_size)

    updates_between_syncs = 0
    if mode.is_separate:
        updates_between_syncs = mode.separate_async.parameter_sync_step or 0

    return RolloutPlan(
        is_separate=mode.is_separate,
        world_size=world_size,
        engines=max(1, world_size // roles.rollout.tensor_model_parallel_size),
        prompts_ahead=prompts_ahead,
        steps_between_syncs=max(1, updates_between_syncs * roles.actor.ppo_mini_batch_size // batch_size),
        max_age=max_age,
        drops_stale_groups=mode.is_async and mode.sampler.max_off_policy_strategy == "drop",
        has_turns=any(one.actor_rollout_ref.rollout.multi_turn.is_on for one in config.by_source().values()),
    )


def make_plan(config: Config) -> Plan:
    prompts = config.data.train_batch_size
    actor = config.actor_rollout_ref.actor
    critic = config.critic
    return Plan(
        world_size=config.trainer.world_size,
        prompts=prompts,
        sequences=prompts * config.actor_rollout_ref.rollout.n,
        actor_updates=prompts // actor.ppo_mini_batch_size * actor.ppo_epochs,
        critic_updates=prompts // critic.ppo_mini_batch_size * critic.ppo_epochs if config.uses_critic else 0,
        passes={name: plan_pass(config, keys) for name, keys in passes_in_use(config).items()},
        rollout=plan_rollout(config),
    )


def total_steps(config: Config, train_rows: int) -> int:
    """An epoch's last partial batch is dropped. Under dynamic sampling this counts one try a step."""
    a_step_takes = config.data.gen_batch_size or config.data.train_batch_size
    if plan_rollout(config).prompts_ahead:  # A try's spare groups are then kept for later steps.
        a_step_takes = config.data.train_batch_size
    batches = train_rows // a_step_takes
    return config.trainer.total_training_steps or batches * config.trainer.total_epochs


def plan_summary(config: Config, train_rows: int | None) -> dict[str, Any]:
    """The plan as JSON. What depends on data that has not been read is null."""
    summary = asdict(make_plan(config))
    for sizes in summary["passes"].values():
        max_rows = sizes["max_rows"]
        sizes["micro_batches_per_rank"] = ceil_div(sizes["rows_per_rank"], max_rows) if max_rows else None
    steps = config.trainer.total_training_steps if train_rows is None else total_steps(config, train_rows)
    return summary | {"train_rows": train_rows, "total_steps": steps}


def describe_plan(config: Config, train_rows: int | None) -> str:
    plan = plan_summary(config, train_rows)
    assumed = "" if world_is_known(config) else " (1 a node assumed: trainer.n_gpus_per_node is not set)"
    updates = f"{plan['actor_updates']} actor"
    if config.uses_critic:
        updates += f", {plan['critic_updates']} critic"
    steps = plan["total_steps"]
    n = config.actor_rollout_ref.rollout.n
    facts = {
        "ranks": f"{plan['world_size']}{assumed}",
        "each step": f"{plan['prompts']} prompts x {n} = {plan['sequences']} sequences",
        "updates a step": updates,
        "total steps": f"{config.trainer.total_epochs} epochs of the data" if steps is None else steps,
    }
    if config.trainer.v1.is_async:
        facts |= _describe_async(config)
    lines = ["Batch plan", *(f"  {name:<16}{fact}" for name, fact in facts.items())]
    lines.append(f"  {'pass':<16}{'data x sequence':<17}{'rows a rank':<13}micro-batches a rank")
    for name, sizes in plan["passes"].items():
        if sizes["max_tokens"]:
            micro_batches = f"as needed, of at most {sizes['max_tokens']} tokens"
        else:
            micro_batches = f"{sizes['micro_batches_per_rank']}, of at most {sizes['max_rows']} rows"
        layout = f"{sizes['data_parallel']} x {sizes['sequence_parallel']}"
        lines.append(f"  {name:<16}{layout:<17}{sizes['rows_per_rank']:<13}{micro_batches}")
    return "\n".join(lines)


def _describe_async(config: Config) -> dict[str, str]:
    plan = plan_rollout(config)
    correction = config.algorithm.rollout_correction
    facts = {"mode": f"{config.trainer.v1.trainer_mode}, {plan.prompts_ahead} prompts ahead"}
    if plan.is_separate:
        facts["rollout ranks"] = f"{plan.world_size}, with new weights every {plan.steps_between_syncs} step(s)"
    if plan.can_be_stale:
        older = "older groups are dropped" if plan.drops_stale_groups else "no group is dropped"
        facts["staleness"] = f"at most {plan.max_age - 1} steps; {older}" if plan.max_age else "no bound"
        methods = {
            "bypass mode": correction.bypass_mode,
            f"{correction.rollout_is} importance weights": correction.weights_the_loss,
            "rejection": correction.rollout_rs,
        }
        used = ", ".join(name for name, is_on in methods.items() if is_on)
        facts["correction"] = used or f"none; {CORRECTION}.rollout_is=token would correct for stale samples"
    return facts
