"""The trainer for supervised fine-tuning: RL's own, with conversations in place of episodes."""

from contextlib import ExitStack

import numpy as np

from verl_lite.algorithms.schedules import learning_rate
from verl_lite.batch import Batch, Ragged
from verl_lite.batch.batch import media_column
from verl_lite.config.schema import Config
from verl_lite.data.prompts import Prompt, PromptSet, at_most
from verl_lite.data.sources import read_rows
from verl_lite.episodes.episode import Group
from verl_lite.errors import DataError, ModelError
from verl_lite.preflight.agent import read_catalog
from verl_lite.preflight.inputs import check_training_prompts, load_policy
from verl_lite.preflight.models import check_models, stop_tokens
from verl_lite.preflight.pictures import check_processors
from verl_lite.preflight.run import Preflight, run_preflight
from verl_lite.reward.function import Function
from verl_lite.run.context import Inputs, RunContext
from verl_lite.run.state import TrainState
from verl_lite.sft.conversations import ConversationReader
from verl_lite.tools.calls import Catalog
from verl_lite.tracking.step_metrics import StepMetrics
from verl_lite.trainer.deployment import Deployment
from verl_lite.trainer.loop import Steps
from verl_lite.trainer.mini_batches import token_weights
from verl_lite.trainer.ray_trainer import RayPPOTrainer
from verl_lite.trainer.updates import Updater
from verl_lite.workers.group import Models


class SftTrainer(RayPPOTrainer):
    @staticmethod
    def check(config: Config, reward_functions: tuple[Function, ...] = ()) -> Preflight:
        return run_preflight(config, load=_load_inputs)

    def _start_steps(self, deployment: Deployment, state: TrainState, cleanup: ExitStack) -> Steps:
        return SftSteps(self._context, deployment.models)


class SftSteps:
    def __init__(self, context: RunContext, models: Models) -> None:
        self._context = context
        self._size = context.config.data.train_batch_size
        self._actor = models.actor
        self._updater = Updater(context, models)

    def train(self, state: TrainState) -> tuple[list[Group], StepMetrics]:
        config = self._context.config
        settings = config.actor_rollout_ref.actor
        metrics = StepMetrics()
        with metrics.timed("step"):
            rows = state.prompts.sampler.take(self._size)
            batch = _collate([self._context.inputs.train[row] for row in rows])
            weights = token_weights(batch, settings.loss_agg_mode, config.max_sequence_length)
            batch = batch.with_columns(advantages=np.ones_like(weights), loss_weight=weights, policy_weight=weights)
            lr = learning_rate(settings.optim, state.step, self._context.total_steps)
            result = metrics.measure("update_actor", self._actor.update, batch, lr)
            self._updater.check_gradient("actor", result, metrics)
        state.step += 1
        metrics["train/loss"] = float(result["pg_loss"].sum(dtype=float))
        metrics["train/grad_norm"] = result.meta["grad_norm"]
        metrics["train/lr"] = lr
        metrics["train/mfu"] = result.meta["seconds_at_peak"] / metrics["timing_s/update_actor"]
        metrics["train/global_tokens"] = int(batch["prompt_ids"].offsets[-1] + batch["response_ids"].offsets[-1])
        metrics["train/trained_tokens"] = int(batch["tokens"].sum())
        metrics["training/global_step"] = state.step
        metrics["training/epoch"] = state.prompts.sampler.epoch
        return [], metrics

    def validate(self, step: int) -> tuple[list[Group], dict[str, float]]:
        """The mean over all trained tokens of all rows."""
        conversations = self._context.inputs.val
        total = 0.0
        tokens = 0
        for start in range(0, len(conversations), self._size):
            batch = _collate([conversations[row] for row in range(len(conversations))[start : start + self._size]])
            total -= self._actor.compute_log_prob(batch)["log_probs"].values.sum(dtype=float)
            tokens += int(batch["tokens"].sum())
        return [], {"val/loss": total / tokens}


def _collate(conversations: list[Prompt]) -> Batch:
    """Everything before the first trained token is the prompt."""
    starts = [one.ground_truth[0][0] for one in conversations]
    masks = []
    for one, first in zip(conversations, starts, strict=True):
        mask = np.zeros(len(one.ids), bool)
        for start, stop in one.ground_truth:
            mask[start:stop] = True
        masks.append(mask[first:])
    pairs = list(zip(conversations, starts, strict=True))
    return Batch(
        {
            **dict.fromkeys(("episode", "prefix"), np.arange(len(conversations))),
            "prompt_ids": Ragged.from_rows((one.ids[:first] for one, first in pairs), np.int32),
            "response_ids": Ragged.from_rows((one.ids[first:] for one, first in pairs), np.int32),
            "loss_mask": Ragged.from_rows(masks, bool),
            "media": media_column([one.media for one in conversations]),
            "tokens": np.array([mask.sum() for mask in masks]),
        }
    )


def _load_inputs(config: Config, _: tuple[Function, ...]) -> Inputs:
    actor, tokenizer, processor = load_policy(config)
    check_models(config, actor, None, tokenizer, [])
    if processor:
        check_processors(config, processor, tokenizer, [])
    if not (tokenizer.chat_template or config.data.apply_chat_template_kwargs.get("chat_template")):
        raise ModelError("The model has no chat template. Give one in model.custom_chat_template.")
    catalog = read_catalog(config) if config.actor_rollout_ref.rollout.multi_turn.has_tools else Catalog({})
    reader = ConversationReader(config, tokenizer, catalog, stop_tokens(actor, tokenizer), actor.can_see)
    data = config.data
    if not config.sft.response_key:  # A table's header is found by the name of this column.
        data = data.model_copy(update={"prompt_key": config.sft.messages_key})

    def load(split: str, files: list[str] | None, max_samples: int) -> PromptSet:
        if not files:
            return PromptSet()
        conversations = PromptSet(reader.read(read_rows(files, split, data, tokenizer)))
        if not conversations:
            raise DataError(f"No row of data.{split}_files is left. Check data.min_score and data.max_length.")
        return at_most(conversations, max_samples, data.shuffle, config.data_seed)

    train = load("train", data.train_files, data.train_max_samples)
    if not config.only_evaluates:
        check_training_prompts(config, train)
    val = load("val", data.val_files, data.val_max_samples)
    return Inputs(
        tokenizer,
        train,
        val,
        sources={},
        actor=actor,
        has_pictures=bool(processor),
        taught_stop_tokens=reader.end_tokens,
    )
