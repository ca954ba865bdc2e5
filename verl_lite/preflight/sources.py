"""Loads each source's prompts, and checks them with its own tools, environment or agent, and reward."""

from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

from verl_lite.config.mix import GENERATOR_PREFIX, GeneratorConfig
from verl_lite.config.multi_turn import VERIFIERS_PREFIX
from verl_lite.config.schema import Config
from verl_lite.data.processor import processor_of
from verl_lite.data.prompts import PromptSet, load_prompts
from verl_lite.data.sources import Readers, generated_rows, read_rows
from verl_lite.data.tokenize import PromptEncoder
from verl_lite.errors import DataError, ModelError, RefusedError
from verl_lite.models.facts import ModelFacts, RewardModelFacts
from verl_lite.preflight.agent import check_rows, inspect_agent, read_catalog
from verl_lite.preflight.models import stop_tokens
from verl_lite.preflight.outside_agent import check_columns, inspect_outside_agent, rows_of_verifiers
from verl_lite.preflight.prompts import check_for_lost_pictures, check_ground_truths, check_prompt_text
from verl_lite.reward.arguments import JUDGE_ADDRESS
from verl_lite.reward.function import Function
from verl_lite.reward.pool import RewardPool, has_scorer
from verl_lite.reward.reasoning import Replies
from verl_lite.run.context import Source
from verl_lite.tools.setup import AgentSetup


class LoadedSource(NamedTuple):
    source: Source
    train: PromptSet
    val: PromptSet
    calls_the_judge: bool


def load_sources(
    config: Config,
    actor: ModelFacts,
    tokenizer: Any,
    reward_model: RewardModelFacts | None,
    functions: tuple[Function, ...],
) -> dict[str, LoadedSource]:
    loaded = {}
    for name, own in config.by_source().items():
        if name and not (own.data.train_files or own.data.val_files):  # `eval` reads no training rows.
            continue
        generator = config.data.sources[name].generator if name else GeneratorConfig()
        try:
            loaded[name] = _load_source(own, generator, actor, tokenizer, reward_model, functions)
            if name and own.data.train_files and not loaded[name].train:
                raise DataError("It has no training rows.")
        except RefusedError as error:
            if not name:
                raise
            raise type(error)(f"In data.sources.{name}: {error}") from None
    if config.reward.reward_model.judges and not any(one.calls_the_judge for one in loaded.values()):
        raise ModelError(
            f"reward.reward_model.model_path={config.reward.reward_model.model_path} is not a sequence classifier, so "
            f"it can only be a judge. But no reward function has the parameter {JUDGE_ADDRESS} (see docs/rewards.md)."
        )
    return loaded


def _load_source(
    config: Config,
    generator: GeneratorConfig,
    actor: ModelFacts,
    tokenizer: Any,
    reward_model: RewardModelFacts | None,
    functions: tuple[Function, ...],
) -> LoadedSource:
    rollout = config.actor_rollout_ref.rollout
    data = config.data
    processor = processor_of(config)
    stops = stop_tokens(actor, tokenizer)
    agent = None
    if rollout.multi_turn.is_on:
        inspect = inspect_outside_agent if rollout.multi_turn.agent.is_on else inspect_agent
        agent = inspect(config, read_catalog(config), tokenizer, stops)
        stops = tuple(sorted(agent.template.end_tokens))

    encoder = agent.template if agent else PromptEncoder(tokenizer, data, processor)
    readers: Readers = {
        VERIFIERS_PREFIX: partial(rows_of_verifiers, config),
        GENERATOR_PREFIX: partial(generated_rows, generator),
    }

    def load(split: str, files: list[str] | None, max_samples: int) -> PromptSet:
        if not files:
            return PromptSet()
        records = read_rows(files, split, data, tokenizer, readers)
        prompts = load_prompts(records, data, encoder, max_samples, config.data_seed)
        check_prompt_text(data, tokenizer, prompts)
        return prompts

    train = load("train", data.train_files, data.train_max_samples)
    val = load("val", data.val_files, data.val_max_samples)
    if actor.can_see and not processor:
        check_for_lost_pictures(data, train or val)
    if agent:
        check_rows(agent, chain(train, val))
        check_columns(agent, train, val)

    scored_train = _scored_by_function(config, agent, train)
    scored_val = _scored_by_function(config, agent, val)
    function, calls_the_judge = _check_reward_function(config, functions, scored_train, scored_val)
    scorers = []
    if reward_model:
        scorers.append(reward_model.description)
    if agent and agent.catalog.environments:
        scorers.append("the environment's rewards")
    if rollout.multi_turn.agent.is_on:
        scorers.append("the agent's own score")
    if function:
        scorers.append(function)

    source = Source(
        config=config,
        stop_tokens=() if rollout.ignore_eos else stops,
        agent=agent,
        runs_reward_function=bool(function),
        scorer=" + ".join(scorers),
        replies=None if config.reward.custom_reward_function.path else Replies(tokenizer),
    )
    return LoadedSource(source, train, val, calls_the_judge)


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
) -> tuple[str | None, bool]:
    """Returns the reward function's description, or None where it does not run, and whether it calls the judge."""
    sources = train.data_sources | val.data_sources
    # A rule that does not count still gives its metrics, where there is one.
    counts = config.reward.adds_function_score and not config.distillation.is_alone
    is_needed = counts and not config.actor_rollout_ref.rollout.multi_turn.agent.is_on  # An agent may score by itself.
    if not sources or not (is_needed or has_scorer(config.reward, sources)):
        return None, False
    with closing(RewardPool(config.reward, config.env_vars, functions)) as pool:
        description = pool.check(sources, train.column_names | val.column_names)
    check_ground_truths(config, train, "data.train_files", pool.takes_ground_truth)
    check_ground_truths(config, val, "data.val_files", pool.takes_ground_truth)
    return description if counts else f"{description}, for metrics only", pool.calls_the_judge
