"""Checks what a run reads: models, prompts, the reward and optional packages. It needs no particular hardware."""

import sys
from contextlib import closing
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from verl_lite import registry
from verl_lite.config.schema import Config
from verl_lite.data.prompts import PromptSet, load_prompts
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.engine.loading import silence_transformers
from verl_lite.errors import ConfigError, DataError
from verl_lite.preflight.models import ModelFacts, check_models, inspect_model, stop_tokens
from verl_lite.preflight.prompts import check_ground_truths, check_prompt_text
from verl_lite.preflight.reward_model import RewardModelFacts, inspect_reward_model
from verl_lite.reward.pool import RewardPool, has_scorer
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

    seed = config.trainer.seed if data.seed is None else data.seed
    train = load_prompts(data.train_files, data, tokenizer, data.train_max_samples, seed)
    val = load_prompts(data.val_files, data, tokenizer, data.val_max_samples, seed) if data.val_files else PromptSet([])
    _check_one_batch(config, len(train))
    for prompts in (train, val):
        check_prompt_text(data, tokenizer, prompts)

    sources = train.data_sources | val.data_sources
    # Beside a reward model, a rule that does not count still gives its metrics, where there is one.
    runs_function = config.reward.counts_rule_reward or has_scorer(config.reward, sources)
    scorers = [reward_model.description] if reward_model else []
    if runs_function:
        with closing(RewardPool(config.reward, config.env_vars)) as pool:
            scorers.append(pool.check(sources) + ("" if config.reward.counts_rule_reward else ", for metrics only"))
        for files_key, prompts in (("data.train_files", train), ("data.val_files", val)):
            check_ground_truths(config, prompts, files_key, pool.takes_ground_truth)
    stops = () if config.actor_rollout_ref.rollout.ignore_eos else stop_tokens(actor, tokenizer)
    return Inputs(tokenizer, stops, train, val, actor, critic, reward_model, runs_function, " + ".join(scorers))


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
