"""Combinations of values that cannot work. A rule yields its violations, each with the overrides that mend it."""

from collections.abc import Iterator
from difflib import get_close_matches

from verl_lite import registry
from verl_lite.config import batch_rules, mix_rules, off_policy_rules
from verl_lite.config.distillation import LOSS, TOP_K
from verl_lite.config.keys import value_of
from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.config.off_policy import MODE
from verl_lite.config.plan import REWARD_MODEL, ROLLOUT
from verl_lite.config.roles import ACTOR
from verl_lite.config.schema import Config
from verl_lite.config.violations import Violation, preferred_fix, refuse, violation


def check_rules(config: Config) -> None:
    """Raise a ConfigError that lists every violation."""
    refuse(find_violations(config))


def find_violations(config: Config) -> list[Violation]:
    violations = list(_run_rules(config))
    preferred = preferred_fix(violations)
    unfixable = sum(not found.fixes for found in violations)
    for found in violations:
        # An alternative is offered only if it works together with the other preferred fixes.
        others = {key: value for key, value in preferred.items() if found.fixes and key not in found.fixes[0]}
        found.fixes[1:] = [
            fix for fix in found.fixes[1:] if len(list(_run_rules(config.with_values(others | fix)))) == unfixable
        ]
    return violations


def _run_rules(config: Config) -> Iterator[Violation]:
    """Each rule sees the config with the earlier rules' fixes applied, so the fixes pass when pasted together."""
    for rule in RULES:
        violations = list(rule(config))
        yield from violations
        fix = preferred_fix(violations)
        if fix:
            config = config.with_values(fix)


def _algorithm_names(config: Config) -> Iterator[Violation]:
    if config.actor_rollout_ref.model.external_lib:
        return  # It may register more names, and is imported later.
    names_by_key = {
        "algorithm.adv_estimator": sorted({*registry.BUILT_IN_ESTIMATORS, *registry.estimators}),
        f"{ACTOR}.policy_loss.loss_mode": sorted({*registry.BUILT_IN_LOSSES, *registry.policy_losses}),
    }
    for key, names in names_by_key.items():
        name = value_of(config, key)
        if name not in names:
            reason = (
                f"{name!r} is not one of {', '.join(names)}. "
                "To add your own, register it in a module named by actor_rollout_ref.model.external_lib."
            )
            yield violation(key, reason, *get_close_matches(name.lower(), names, n=1, cutoff=0.8))


def _groups(config: Config) -> Iterator[Violation]:
    rollout = config.actor_rollout_ref.rollout
    estimator = config.algorithm.adv_estimator
    needs_group = estimator in registry.GROUP_ESTIMATORS and not config.distillation.is_alone
    filters = config.algorithm.filter_groups.enable
    user = "algorithm.filter_groups.enable" if filters and not needs_group else f"algorithm.adv_estimator={estimator}"
    if rollout.n == 1 and (needs_group or filters):
        reason = f"{user} compares a prompt's responses, and a group of 1 has no baseline."
        yield violation(f"{ROLLOUT}.n", reason, 2, 8)
    if needs_group or filters or estimator == "remax":
        reason = f"greedy decoding gives a prompt the same response every time, so {user} has nothing to compare."
        if not rollout.do_sample:
            yield violation(f"{ROLLOUT}.do_sample", reason, True)
        if rollout.temperature == 0:
            yield violation(f"{ROLLOUT}.temperature", reason, 1.0)


def _gdpo(config: Config) -> Iterator[Violation]:
    if config.algorithm.adv_estimator != "gdpo":
        return
    keys = config.algorithm.gdpo_reward_keys
    weights = config.algorithm.gdpo_reward_weights
    if not keys:
        yield violation("algorithm.gdpo_reward_keys", "gdpo needs the names of the reward's components, as [a,b].")
    elif weights and len(weights) != len(keys):
        yield violation("algorithm.gdpo_reward_weights", f"there are {len(weights)} for {len(keys)} keys.", None)


def _distillation(config: Config) -> Iterator[Violation]:
    settings = config.distillation
    loss = config.distillation.distillation_loss
    key = "distillation.teacher_models"
    if not settings.enabled:
        return
    keys = [teacher.key for teacher in settings.teachers.values()]
    if not keys:
        yield violation(f"{key}.teacher_model.model_path", "distillation.enabled needs a teacher: name its model here.")
    if len(keys) > 1 and len(set(keys) - {None}) < len(keys):
        yield violation(
            key, f"each of several teachers needs its own key, a value of the column {settings.teacher_key}."
        )
    if loss.loss_mode in ("kl", "k1") and not loss.use_policy_gradient:
        reason = f"the gradient of {loss.loss_mode} does not depend on the teacher, so it can only be an advantage."
        yield violation(f"{LOSS}.use_policy_gradient", reason, True)
    if loss.loss_mode == TOP_K and not loss.topk:
        yield violation(f"{LOSS}.topk", f"{TOP_K} needs a number of tokens.", 32)
    unused = {f"{ACTOR}.use_kl_loss": False, f"{ACTOR}.entropy_coeff": 0.0, "algorithm.use_kl_in_reward": False}
    for name, off in unused.items():
        if settings.is_alone and value_of(config, name):
            yield violation(name, f"it belongs to the usual loss, which {LOSS}.use_task_rewards=false leaves out.", off)


def _rollout(config: Config) -> Iterator[Violation]:
    rollout = config.actor_rollout_ref.rollout
    longest = config.max_sequence_length
    if rollout.name == "hf" and rollout.tensor_model_parallel_size > 1:
        reason = f"it is {rollout.tensor_model_parallel_size}, but {ROLLOUT}.name=hf keeps a whole model on each rank."
        yield violation(f"{ROLLOUT}.tensor_model_parallel_size", reason, 1)
    if rollout.max_model_len is not None and rollout.max_model_len < longest:
        reason = f"{rollout.max_model_len} is below data.max_prompt_length + data.max_response_length = {longest}."
        yield violation(f"{ROLLOUT}.max_model_len", reason, longest, None)


def _multi_turn(config: Config) -> Iterator[Violation]:
    settings = config.actor_rollout_ref.rollout.multi_turn
    if settings.environment.name and not settings.environment.path:
        yield violation(f"{MULTI_TURN}.environment.path", f"name the file that defines {settings.environment.name}.")
    elif settings.enable and not settings.is_on:
        reason = (
            "nothing would answer the model. Set function_tool_path, tool_config_path, environment.path or "
            "agent.path beside it."
        )
        yield violation(f"{MULTI_TURN}.enable", reason)


def _agent(config: Config) -> Iterator[Violation]:
    settings = config.actor_rollout_ref.rollout.multi_turn
    agent = settings.agent
    key = f"{MULTI_TURN}.agent"
    kinds = [name for name in ("path", "command", "verifiers") if getattr(agent, name)]
    if not kinds:
        given = [name for name, default in type(agent)() if getattr(agent, name) != default]
        if given:
            yield violation(f"{key}.{given[0]}", f"it is set, but there is no agent. Name its file in {key}.path.")
        return
    if len(kinds) > 1:
        yield violation(f"{key}.{kinds[1]}", f"a run has one agent, and {key}.{kinds[0]} is set too.")
    if agent.command and agent.kwargs:
        yield violation(f"{key}.kwargs", "a command gets none. Write its arguments into agent.command.")
    if settings.has_tools or settings.environment.path:
        reason = "an agent runs its own tools, so the run can have no other tools and no environment."
        yield violation(f"{key}.{kinds[0]}", reason)
    if settings.max_user_turns:
        yield violation(f"{MULTI_TURN}.max_user_turns", "an agent's turns are limited by max_assistant_turns.", None)


def _reward(config: Config) -> Iterator[Violation]:
    model = config.reward.reward_model
    shaping = config.reward.reward_kwargs
    if model.enable and not model.model_path:
        yield violation(f"{REWARD_MODEL}.model_path", f"{REWARD_MODEL}.enable needs a model: name its folder here.")
    function = config.reward.custom_reward_function
    key = "reward.custom_reward_function"
    if not function.names or len(set(function.names)) < len(function.names):
        yield violation(f"{key}.name", "it must name at least one function, and each only once.")
    buffer = shaping.overlong_buffer_cfg
    limit = shaping.max_resp_len
    if buffer.enable and not 0 < buffer.len <= limit:
        reason = f"{buffer.len} is not between 1 and reward.reward_kwargs.max_resp_len={limit}."
        yield violation(
            "reward.reward_kwargs.overlong_buffer_cfg.len", reason, min(buffer.len or limit // 4, limit) or 1
        )


def _judge(config: Config) -> Iterator[Violation]:
    if config.reward.reward_model.judges and not all(one.reward.num_workers for one in config.by_source().values()):
        yield violation("reward.num_workers", "the driver serves the judge, so it cannot also wait for it in a reward.")


def _each_source(config: Config) -> Iterator[Violation]:
    """What a source only inherits has been reported for the run."""
    if not config.data.sources:
        return
    rules = (_multi_turn, _agent, _reward)
    inherited = [found for rule in rules for found in rule(config)]
    for name, own in config.by_source().items():
        for found in (found for rule in rules for found in rule(own) if found not in inherited):
            yield Violation(f"{mix_rules.SOURCES}.{name}.{found.key.removeprefix(f'{ROLLOUT}.')}", found.reason)


def _sft(config: Config) -> Iterator[Violation]:
    needed = {
        "algorithm.adv_estimator": "reinforce_plus_plus",
        "algorithm.use_kl_in_reward": False,
        f"{ACTOR}.policy_loss.loss_mode": "gpg",
        f"{ACTOR}.ppo_mini_batch_size": config.data.train_batch_size,
        f"{ACTOR}.ppo_epochs": 1,
        f"{ACTOR}.use_kl_loss": False,
        f"{ROLLOUT}.n": 1,
        f"{ROLLOUT}.temperature": 1.0,
        f"{REWARD_MODEL}.enable": False,
        "distillation.enabled": False,
        "data.sampler.class_path": None,
        MODE: "sync",
    }
    for key, value in needed.items() if config.sft.enable else ():
        if value_of(config, key) != value:
            yield violation(key, "supervised fine-tuning is one update a step on the cross-entropy alone.", value)


def _data(config: Config) -> Iterator[Violation]:
    data = config.data
    batch = config.data.train_batch_size
    if not (data.train_files or data.sources or config.trainer.val_only):
        yield violation("data.train_files", "it names no file.")
    if data.gen_batch_size not in (None, batch) and not config.algorithm.filter_groups.enable:
        reason = (
            f"{data.gen_batch_size} differs from data.train_batch_size={batch}, "
            "which has a meaning only with algorithm.filter_groups.enable=true."
        )
        yield violation("data.gen_batch_size", reason, None)
    if data.train_files and not data.sources and data.train_max_samples != -1 and data.train_max_samples < batch:
        reason = f"{data.train_max_samples} rows do not fill one batch of data.train_batch_size={batch}."
        yield violation("data.train_max_samples", reason, batch, -1)
    for section, name, path in (("custom_cls", "name", "path"), ("sampler", "class_name", "class_path")):
        if value_of(config, f"data.{section}.{path}") and not value_of(config, f"data.{section}.{name}"):
            yield violation(f"data.{section}.{name}", f"name the class in data.{section}.{path}.")
    if data.val_max_samples != -1 and data.val_max_samples < 1:
        yield violation("data.val_max_samples", f"{data.val_max_samples} is neither positive nor -1 (all rows).", -1)


def _trainer(config: Config) -> Iterator[Violation]:
    trainer = config.trainer
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        reason = "resume_path needs trainer.resume_from_path to name a global_step_N folder."
        yield violation("trainer.resume_mode", reason, "auto")
    if trainer.val_only and not config.has_val_rows:
        yield violation("trainer.val_only", "there is nothing to validate on: data.val_files is empty.")
    if trainer.best_checkpoint_metric and not config.has_val_rows:
        yield violation("trainer.best_checkpoint_metric", "it needs validation, but data.val_files is empty.", None)
    elif trainer.best_checkpoint_metric and trainer.test_freq < 1 and not config.sft.test_each_epoch:
        reason = f"{trainer.test_freq} never validates a trained model, which trainer.best_checkpoint_metric needs."
        yield violation("trainer.test_freq", reason, trainer.save_freq if trainer.save_freq > 0 else 10)


# A rule comes after those whose fixes can change its outcome.
RULES = (
    _algorithm_names,
    _groups,
    _gdpo,
    _distillation,
    _rollout,
    _multi_turn,
    _agent,
    off_policy_rules.rollout_nodes,
    batch_rules.parallel_sizes,
    batch_rules.expert_parallel_sizes,
    batch_rules.tensor_parallel_size,
    batch_rules.mini_batches,
    off_policy_rules.sync_interval,
    off_policy_rules.staleness,
    off_policy_rules.correction,
    batch_rules.micro_batches,
    batch_rules.token_budgets,
    _reward,
    _judge,
    mix_rules.sources,
    _each_source,
    _sft,
    _data,
    _trainer,
)
