"""Checks that every model which reads the policy's tokens takes its pictures in the same way."""

from typing import Any

import torch

from verl_lite.config.schema import Config
from verl_lite.data.processor import Processor, processor_of
from verl_lite.errors import ModelError
from verl_lite.models.facts import ModelFacts


def check_processors(config: Config, processor: Processor, tokenizer: Any, others: list[ModelFacts | None]) -> None:
    """The others get the pixels that the policy's processor prepares."""
    policy = config.actor_rollout_ref.model.path
    try:
        context, ours = processor.trial()
    except Exception as error:  # A processor may raise anything for an option's value.
        raise ModelError(f"The processor of {policy} fails. Check data.mm_processor_kwargs: {error}") from error
    expansion = processor.expansion(context.media[0].picture.size)
    if tokenizer(expansion.text)["input_ids"].count(processor.token_id) != expansion.features:
        raise ModelError(f"The tokenizer does not know the tokens that {policy} has for pictures.")

    for path in {model.source.path for model in others if model} - {policy}:
        other = processor_of(config, path)
        assert other
        _, theirs = other.trial()
        if ours.keys() != theirs.keys() or not all(torch.equal(ours[name], theirs[name]) for name in ours):
            raise ModelError(f"{path} prepares pictures in another way than the policy. Choose a model of its family.")
