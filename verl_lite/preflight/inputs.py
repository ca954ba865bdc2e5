"""Loads and checks what a run reads: its prompts, its models' configs and its reward. It needs no GPU."""

from contextlib import closing
from functools import partial
from importlib.util import find_spec
from itertools import chain
from typing import Any

from verl_lite.config.multi_turn import VERIFIERS_PREFIX
from verl_lite.config.schema import Config
from verl_lite.data.curriculum import Curriculum
from verl_lite.data.picture_sources import PicturesAreOff
from verl_lite.data.processor import processor_of
from verl_lite.data.prompts import PromptSet, load_prompts
from verl_lite.data.sources import read_rows
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.errors import ConfigError, DataError, ModelError
from verl_lite.models.loading import silence_transformers
from verl_lite.preflight.agent import check_rows, inspect_agent, read_catalog
from verl_lite.preflight.models import check_models, expert_problem, inspect_model, stop_tokens
from verl_lite.preflight.outside_agent import check_columns, inspect_outside_agent, rows_of_verifiers
from verl_lite.preflight.pictures import check_processors
from verl_lite.preflight.prompts import check_for_lost_pictures, check_ground_truths, check_prompt_text
from verl_lite.preflight.reward_model import inspect_reward_model
from verl_lite.preflight.teachers import check_routing, inspect_reference, inspect_teachers
from verl_lite.reward.function import Function
from verl_lite.reward.pool import RewardPool, has_scorer
from verl_lite.reward.reasoning import Replies
from verl_lite.run.context import Inputs
from verl_lite.tools.setup import AgentSetup
from verl_lite.tracking.loggers import check_loggers


def load_inputs(config: Config, reward_functions: tuple[Function, ...] = ()) -> Inputs:
    """Only the rows tell whether the run has pictures. The first one starts the loading again, with the towers."""
    try:
        return _load_inputs(config, reward_functions)
    except PicturesAreOff:
        pass
    return _load_inputs(config.with_values({"data.use_images": True}), reward_functions)


def _load_inputs(config: Config, reward_functions: tuple[Function, ...]) -> Inputs:
    model = config.actor_rollout_ref.model
    rollout = config.actor_rollout_ref.rollout
    data = config.data
    silence_transformers()
    check_loggers(config)
    _check_extensions(config)

    actor = inspect_model(model, "actor_rollout_ref.model.path", config.towers)
    critic = inspect_model(config.critic.model, "critic.model.path", config.towers) if config.uses_critic else None
    tokenizer = load_tokenizer(model.tokenizer_path or model.path, model.trust_remote_code, model.custom_chat_template)
    processor = processor_of(config)
    if processor and not model.custom_chat_template:  # The tokenizer's own template may know only text.
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    reference = inspect_reference(config, tokenizer)
    teachers = inspect_teachers(config, tokenizer)
    frozen = [("ref", reference or actor)]
    frozen += [("teacher", teacher) for teacher in teachers.values()]
    check_models(config, actor, critic, tokenizer, frozen)
    if processor:
        check_processors(config, processor, tokenizer, [critic, reference, *teachers.values()])
    reward_model = inspect_reward_model(config) if config.reward.reward_model.enable else None
    problem = reward_model and expert_problem(config, "reward_model", reward_model.model)
    if problem:
        raise ModelError(problem)

    stops = stop_tokens(actor, tokenizer)
    agent = None
    if rollout.multi_turn.is_on:
        inspect = inspect_outside_agent if rollout.multi_turn.agent.is_on else inspect_agent
        agent = inspect(config, read_catalog(config), tokenizer, stops)
        stops = tuple(sorted(agent.template.end_tokens))
    if rollout.ignore_eos:
        stops = ()

    encoder = agent.template if agent else PromptEncoder(tokenizer, data, processor)
    train = _load_split(config, "train", data.train_files, data.train_max_samples, encoder, tokenizer)
    val = _load_split(config, "val", data.val_files, data.val_max_samples, encoder, tokenizer)
    if not config.only_evaluates:
        _check_training_prompts(config, train)
    check_prompt_text(data, tokenizer, train)
    check_prompt_text(data, tokenizer, val)
    if hasattr(actor.whole_config, "vision_config") and not processor:
        check_for_lost_pictures(data, train or val)
    if agent:
        check_rows(agent, chain(train, val))
        check_columns(agent, train, val)

    scored_train = _scored_by_function(config, agent, train)
    scored_val = _scored_by_function(config, agent, val)
    function = _check_reward_function(config, reward_functions, scored_train, scored_val)
    scorers = []
    if reward_model:
        scorers.append(reward_model.description)
    if agent and agent.catalog.environments:
        scorers.append("the environment's rewards")
    if rollout.multi_turn.agent.is_on:
        scorers.append("the agent's own score")
    if function:
        scorers.append(function)

    return Inputs(
        tokenizer=tokenizer,
        stop_tokens=stops,
        train=train,
        val=val,
        actor=actor,
        critic=critic,
        reward_model=reward_model,
        runs_reward_function=bool(function),
        scorer=" + ".join(scorers),
        agent=agent,
        reference=reference,
        teachers=teachers,
        reward_functions=reward_functions,
        has_pictures=bool(processor),
        replies=None if config.reward.custom_reward_function.path else Replies(tokenizer),
    )


def _load_split(
    config: Config, split: str, sources: list[str] | None, max_samples: int, encoder: PromptEncoder, tokenizer: Any
) -> PromptSet:
    if not sources:
        return PromptSet()
    records = read_rows(sources, split, config.data, tokenizer, {VERIFIERS_PREFIX: partial(rows_of_verifiers, config)})
    return load_prompts(records, config.data, encoder, max_samples, config.data_seed)


def _scored_by_function(config: Config, agent: AgentSetup | None, prompts: PromptSet) -> PromptSet:
    """An environment takes the place of the built-in scorers, but not of the user's own function."""
    if not agent or config.reward.custom_reward_function.path:
        return prompts
    if agent.settings.agent.verifiers:
        return PromptSet()
    if not agent.catalog.environments:
        return prompts
    return prompts.select(index for index, prompt in enumerate(prompts) if not agent.environment_of(prompt))


def _check_reward_function(
    config: Config, functions: tuple[Function, ...], train: PromptSet, val: PromptSet
) -> str | None:
    """Returns the reward function's description, or None where it does not run."""
    sources = train.data_sources | val.data_sources
    # A rule that does not count still gives its metrics, where there is one.
    counts = config.reward.adds_function_score and not config.distillation.is_alone
    is_needed = counts and not config.actor_rollout_ref.rollout.multi_turn.agent.is_on  # An agent may score by itself.
    if not sources or not (is_needed or has_scorer(config.reward, sources)):
        return None
    with closing(RewardPool(config.reward, config.env_vars, functions)) as pool:
        description = pool.check(sources, train.column_names | val.column_names)
    check_ground_truths(config, train, "data.train_files", pool.takes_ground_truth)
    check_ground_truths(config, val, "data.val_files", pool.takes_ground_truth)
    return description if counts else f"{description}, for metrics only"


def _check_extensions(config: Config) -> None:
    model = config.actor_rollout_ref.model
    if model.uses_lora and find_spec("peft") is None:
        raise ConfigError('LoRA needs peft. Run pip install ".[lora]" in the verl_lite checkout.')


def _check_training_prompts(config: Config, train: PromptSet) -> None:
    key = "gen_batch_size" if config.data.gen_batch_size else "train_batch_size"
    batch_size = getattr(config.data, key)
    if len(train) < batch_size:
        raise DataError(f"There are {len(train)} usable training rows, fewer than one batch: data.{key}={batch_size}.")
    check_routing(config.distillation, train)
    if config.data.sampler.class_path:
        Curriculum(config.data, train, config.data_seed)  # Building the user's sampler shows its mistakes now.
