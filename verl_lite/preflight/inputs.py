"""Checks what a run reads: models, prompts, the reward and optional packages. It needs no particular hardware."""

import pickle
from contextlib import closing
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import chain
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.data.prompts import PromptSet, load_prompts
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.data_hooks.curriculum import Curriculum
from verl_lite.data_hooks.sources import read_rows
from verl_lite.engine.loading import silence_transformers
from verl_lite.errors import ConfigError, DataError
from verl_lite.preflight.agent import check_rows, inspect_agent, read_catalog
from verl_lite.preflight.models import ModelFacts, check_models, inspect_model, stop_tokens
from verl_lite.preflight.prompts import check_ground_truths, check_prompt_text
from verl_lite.preflight.reward_model import RewardModelFacts, inspect_reward_model
from verl_lite.preflight.teachers import check_routing, inspect_reference, inspect_teachers
from verl_lite.reward.function import Function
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
    reference: ModelFacts | None
    teachers: dict[str, ModelFacts]
    reward_functions: tuple[Function, ...]


def check_inputs(config: Config, reward_functions: tuple[Function, ...] = ()) -> Inputs:
    model, data = config.actor_rollout_ref.model, config.data
    silence_transformers()
    check_loggers(config)
    _check_extensions(config)
    actor = inspect_model(model, "actor_rollout_ref.model.path")
    critic = inspect_model(config.critic.model, "critic.model.path") if config.uses_critic else None
    tokenizer = load_tokenizer(model.tokenizer_path or model.path, model.trust_remote_code, model.custom_chat_template)
    reference, teachers = inspect_reference(config, tokenizer), inspect_teachers(config, tokenizer)
    frozen = [("ref", reference or actor), *(("teacher", teacher) for teacher in teachers.values())]
    check_models(config, actor, critic, tokenizer, frozen)
    reward_model = inspect_reward_model(config) if config.reward.reward_model.enable else None

    rollout, stops = config.actor_rollout_ref.rollout, stop_tokens(actor, tokenizer)
    agent = inspect_agent(config, read_catalog(config), tokenizer, stops) if rollout.multi_turn.is_on else None
    stops = () if rollout.ignore_eos else tuple(sorted(agent.template.end_tokens)) if agent else stops

    encoder = agent.template if agent else PromptEncoder(tokenizer, data)
    train = _load(config, "train", data.train_files, data.train_max_samples, encoder, tokenizer)
    val = _load(config, "val", data.val_files, data.val_max_samples, encoder, tokenizer)
    if not config.only_evaluates:
        _check_one_batch(config, len(train))
        check_routing(config.distillation, train)
        if data.sampler.class_path:
            Curriculum(data, train, config.data_seed)
    for prompts in (train, val):
        check_prompt_text(data, tokenizer, prompts)
    scorers = [reward_model.description] if reward_model else []
    if agent:
        check_rows(agent, chain(train, val))
        scorers += ["the environment's rewards"] if agent.catalog.environments else []
    function = _check_reward_function(
        config, reward_functions, *(_scored_by_function(config, agent, one) for one in (train, val))
    )
    scorer = " + ".join(filter(None, [*scorers, function]))
    return Inputs(
        tokenizer, stops, train, val, actor, critic, reward_model, bool(function), scorer, agent, reference, teachers,
        reward_functions,
    )  # fmt: skip


def _load(
    config: Config, split: str, sources: list[str] | None, most: int, encoder: PromptEncoder, tokenizer: Any
) -> PromptSet:
    if not sources:
        return PromptSet([])
    return load_prompts(read_rows(sources, split, config.data, tokenizer), config.data, encoder, most, config.data_seed)


def _scored_by_function(config: Config, agent: AgentSetup | None, prompts: PromptSet) -> PromptSet:
    """An environment takes the place of the built-in scorers, but not of the user's own function."""
    if not (agent and agent.catalog.environments) or config.reward.custom_reward_function.path:
        return prompts
    return PromptSet([pickle.dumps(prompt) for prompt in prompts if not agent.environment_of(prompt)])


def _check_reward_function(
    config: Config, functions: tuple[Function, ...], train: PromptSet, val: PromptSet
) -> str | None:
    """Returns its description, or None where it does not run."""
    sources = train.data_sources | val.data_sources
    # A rule that does not count still gives its metrics, where there is one.
    counts = config.reward.counts_rule_reward and not config.distillation.is_alone
    if not sources or not (counts or has_scorer(config.reward, sources)):
        return None
    with closing(RewardPool(config.reward, config.env_vars, functions)) as pool:
        description = pool.check(
            sources, {str(name) for one in chain(train, val) for name in (*one.columns, *one.extra_info)}
        )
    for files_key, prompts in (("data.train_files", train), ("data.val_files", val)):
        check_ground_truths(config, prompts, files_key, pool.takes_ground_truth)
    return description + ("" if counts else ", for metrics only")


def _check_extensions(config: Config) -> None:
    model = config.actor_rollout_ref.model
    if model.uses_lora and find_spec("peft") is None:
        raise ConfigError('LoRA needs peft. Run pip install ".[lora]" in the verl_lite checkout.')


def _check_one_batch(config: Config, rows: int) -> None:
    key = "gen_batch_size" if config.data.gen_batch_size else "train_batch_size"
    if rows < (size := getattr(config.data, key)):
        raise DataError(f"There are {rows} usable training rows, fewer than one batch: data.{key}={size}.")
