"""Checks what a run reads: models, prompts, the reward and optional packages. It needs no particular hardware."""

import pickle
import sys
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from itertools import chain
from typing import Any

from verl_lite import registry
from verl_lite.config.schema import Config
from verl_lite.data.prompts import PromptSet, load_prompts
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.engine.loading import silence_transformers
from verl_lite.errors import ConfigError, DataError
from verl_lite.preflight.agent import check_rows, inspect_agent, read_catalog
from verl_lite.preflight.models import ModelFacts, check_models, inspect_model, stop_tokens
from verl_lite.preflight.prompts import check_ground_truths, check_prompt_text
from verl_lite.preflight.reward_model import RewardModelFacts, inspect_reward_model
from verl_lite.reward.pool import RewardPool, has_scorer
from verl_lite.tools.setup import AgentSetup
from verl_lite.tracking.loggers import check_loggers


@dataclass(frozen=True)
class Inputs:
    tokenizer: Any
    stop_tokens: tuple[int, ...]
    train: PromptSet
    val: PromptSet
    actor: ModelFacts
    critic: ModelFacts | None
    reward_model: RewardModelFacts | None
    runs_reward_function: bool
    scorer: str
    agent: AgentSetup | None


def check_inputs(config: Config) -> Inputs:
    model, data = config.actor_rollout_ref.model, config.data
    silence_transformers()
    check_loggers(config)
    _check_extensions(config)
    actor = inspect_model(model, "actor_rollout_ref.model.path")
    critic = inspect_model(config.critic.model, "critic.model.path") if config.uses_critic else None
    tokenizer = load_tokenizer(model.tokenizer_path or model.path, model.trust_remote_code, model.custom_chat_template)
    check_models(config, actor, critic, tokenizer)
    reward_model = inspect_reward_model(config) if config.reward.reward_model.enable else None

    rollout, stops = config.actor_rollout_ref.rollout, stop_tokens(actor, tokenizer)
    agent = inspect_agent(config, read_catalog(config), tokenizer, stops) if rollout.multi_turn.is_on else None
    stops = () if rollout.ignore_eos else tuple(sorted(agent.template.end_tokens)) if agent else stops

    seed = config.trainer.seed if data.seed is None else data.seed
    encoder = agent.template if agent else PromptEncoder(tokenizer, data)
    train = load_prompts(data.train_files, data, encoder, data.train_max_samples, seed)
    val = load_prompts(data.val_files, data, encoder, data.val_max_samples, seed) if data.val_files else PromptSet([])
    _check_one_batch(config, len(train))
    for prompts in (train, val):
        check_prompt_text(data, tokenizer, prompts)
    scorers = [reward_model.description] if reward_model else []
    if agent:
        check_rows(agent, chain(train, val))
        scorers += ["the environment's rewards"] if agent.catalog.environments else []
    function = _check_reward_function(config, *(_scored_by_function(config, agent, one) for one in (train, val)))
    scorer = " + ".join(filter(None, [*scorers, function]))
    return Inputs(tokenizer, stops, train, val, actor, critic, reward_model, bool(function), scorer, agent)


def _scored_by_function(config: Config, agent: AgentSetup | None, prompts: PromptSet) -> PromptSet:
    """An environment takes the place of the built-in scorers, but not of the user's own function."""
    if not (agent and agent.catalog.environments) or config.reward.custom_reward_function.path:
        return prompts
    return PromptSet([pickle.dumps(prompt) for prompt in prompts if not agent.environment_of(prompt)])


def _check_reward_function(config: Config, train: PromptSet, val: PromptSet) -> str | None:
    """Returns its description, or None where it does not run."""
    sources = train.data_sources | val.data_sources
    # Beside a reward model, a rule that does not count still gives its metrics, where there is one.
    if not sources or not (config.reward.counts_rule_reward or has_scorer(config.reward, sources)):
        return None
    with closing(RewardPool(config.reward, config.env_vars)) as pool:
        description = pool.check(sources)
    for files_key, prompts in (("data.train_files", train), ("data.val_files", val)):
        check_ground_truths(config, prompts, files_key, pool.takes_ground_truth)
    return description + ("" if config.reward.counts_rule_reward else ", for metrics only")


def _check_extensions(config: Config) -> None:
    model = config.actor_rollout_ref.model
    if model.uses_lora and find_spec("peft") is None:
        raise ConfigError('LoRA needs peft. Run pip install ".[lora]" in the verl_lite checkout.')
    import_module("verl_lite.algorithms")
    wanted = {
        "algorithm.adv_estimator": (config.algorithm.adv_estimator, registry.estimators),
        "actor.policy_loss.loss_mode": (config.actor_rollout_ref.actor.policy_loss.loss_mode, registry.policy_losses),
    }
    if library := model.external_lib:
        # It is written for workers, so the driver imports it only for a name that it must bring.
        try:
            if any(name not in table for name, table in wanted.values()):
                import_module(library)
            elif library not in sys.modules and find_spec(library.partition(".")[0]) is None:
                raise ModuleNotFoundError("no such module is on PYTHONPATH")
        except (Exception, SystemExit) as error:
            raise ConfigError(f"actor_rollout_ref.model.external_lib={library} does not import: {error!r}") from error
    for key, (name, table) in wanted.items():
        if name not in table:
            raise ConfigError(f"{key}={name} is not registered. Known: {', '.join(sorted(table))}.")


def _check_one_batch(config: Config, rows: int) -> None:
    key = "gen_batch_size" if config.data.gen_batch_size else "train_batch_size"
    if rows < (size := getattr(config.data, key)):
        raise DataError(f"There are {rows} usable training rows, fewer than one batch: data.{key}={size}.")
