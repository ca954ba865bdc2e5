"""Loads and checks what a run reads: its prompts, its models' configs and its reward. It needs no GPU."""

from importlib.util import find_spec
from typing import Any

from verl_lite.config.schema import Config
from verl_lite.data.curriculum import Curriculum
from verl_lite.data.processor import Processor, processor_of
from verl_lite.data.prompts import PromptSet
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.errors import ConfigError, DataError, ModelError
from verl_lite.models.facts import ModelFacts
from verl_lite.models.loading import silence_transformers
from verl_lite.preflight.models import check_models, expert_problem, inspect_model
from verl_lite.preflight.pictures import check_processors
from verl_lite.preflight.reward_model import inspect_judge, inspect_reward_model
from verl_lite.preflight.sources import load_sources
from verl_lite.preflight.teachers import check_routing, inspect_reference, inspect_teachers
from verl_lite.reward.function import Function
from verl_lite.run.context import Inputs
from verl_lite.tracking.loggers import check_loggers


def load_inputs(config: Config, reward_functions: tuple[Function, ...] = ()) -> Inputs:
    actor, tokenizer, processor = load_policy(config)
    critic = inspect_model(config.critic.model, "critic.model.path", config.towers) if config.uses_critic else None
    reference = inspect_reference(config, tokenizer)
    teachers = inspect_teachers(config, tokenizer)
    frozen = [("ref", reference or actor)]
    frozen += [("teacher", teacher) for teacher in teachers.values()]
    check_models(config, actor, critic, tokenizer, frozen)
    if processor:
        check_processors(config, processor, tokenizer, [critic, reference, *teachers.values()])
    reward_model = inspect_reward_model(config) if config.reward.reward_model.classifies else None
    judge = inspect_judge(config) if config.reward.reward_model.judges else None
    rewarding = reward_model or judge
    problem = rewarding and expert_problem(config, "reward_model", rewarding.model)
    if problem:
        raise ModelError(problem)

    loaded = load_sources(config, actor, tokenizer, reward_model, reward_functions)
    train = PromptSet.mixed({name: one.train for name, one in loaded.items()})
    if not config.only_evaluates:
        check_training_prompts(config, train)
    return Inputs(
        tokenizer=tokenizer,
        train=train,
        val=PromptSet.mixed({name: one.val for name, one in loaded.items()}),
        sources={name: one.source for name, one in loaded.items()},
        actor=actor,
        has_pictures=bool(processor),
        critic=critic,
        reward_model=reward_model,
        judge=judge,
        reference=reference,
        teachers=teachers,
        reward_functions=reward_functions,
    )


def load_policy(config: Config) -> tuple[ModelFacts, Any, Processor | None]:
    """The facts of the model that is trained, its tokenizer, and its processor if the run has pictures."""
    model = config.actor_rollout_ref.model
    silence_transformers()
    check_loggers(config)
    if model.uses_lora and find_spec("peft") is None:
        raise ConfigError('LoRA needs peft. Run pip install ".[lora]" in the verl_lite checkout.')
    actor = inspect_model(model, "actor_rollout_ref.model.path", config.towers)
    tokenizer = load_tokenizer(model.tokenizer_path or model.path, model.trust_remote_code, model.custom_chat_template)
    processor = processor_of(config)
    if processor and not model.custom_chat_template:  # The tokenizer's own template may know only text.
        tokenizer.chat_template = processor.chat_template or tokenizer.chat_template
    return actor, tokenizer, processor


def check_training_prompts(config: Config, train: PromptSet) -> None:
    key = "gen_batch_size" if config.data.gen_batch_size else "train_batch_size"
    batch_size = getattr(config.data, key)
    if len(train) < batch_size:
        raise DataError(f"There are {len(train)} usable training rows, fewer than one batch: data.{key}={batch_size}.")
    check_routing(config.distillation, train)
    if config.data.sampler.class_path:
        Curriculum(config.data, train, config.data_seed)  # Building the user's sampler shows its mistakes now.
