"""Checks the frozen models that read the policy's token ids: a reference of its own, and teachers."""

from collections.abc import Iterable
from typing import Any

from verl_lite.config.distillation import DistillationConfig
from verl_lite.config.schema import Config
from verl_lite.data.columns import column_of
from verl_lite.data.prompts import Prompt
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.errors import DataError, ModelError
from verl_lite.models.facts import ModelFacts
from verl_lite.preflight.models import inspect_model


def inspect_reference(config: Config, tokenizer: Any) -> ModelFacts | None:
    """None where there is no reference, or it is the actor's own model."""
    source = config.actor_rollout_ref.own_reference
    if not (config.uses_reference and source):
        return None
    key = "actor_rollout_ref.ref.model.path"
    return _with_the_same_tokens(inspect_model(source, key, config.towers), key, tokenizer)


def inspect_teachers(config: Config, tokenizer: Any) -> dict[str, ModelFacts]:
    keys = {name: f"distillation.teacher_models.{name}.model_path" for name in config.teacher_sources}
    return {
        name: _with_the_same_tokens(inspect_model(source, keys[name], config.towers), keys[name], tokenizer)
        for name, source in config.teacher_sources.items()
    }


def _with_the_same_tokens(model: ModelFacts, key: str, tokenizer: Any) -> ModelFacts:
    """Either tokenizer may have added tokens that the other lacks, as a chat model has beside its base model."""
    try:
        theirs = load_tokenizer(model.source.path, model.source.trust_remote_code)
    except ModelError as error:
        raise ModelError(f"{key} needs its tokenizer beside it, to show that it is the policy's. {error}") from None
    ours, others = ({id: token for token, id in one.get_vocab().items()} for one in (tokenizer, theirs))
    added = {*tokenizer.get_added_vocab().values(), *theirs.get_added_vocab().values()}
    for id in sorted({*ours, *others}):
        if ours.get(id) != others.get(id) and not (id in added and (id not in ours or id not in others)):
            raise ModelError(
                f"{key}={model.source.path} has another tokenizer than the policy, but reads the policy's token ids: "
                f"{id} is {others.get(id)!r} there, and {ours.get(id)!r} here. Choose a model of the policy's family."
            )
    return model


def teacher_of(config: DistillationConfig, prompt: Prompt) -> str:
    teachers = config.teachers
    if len(teachers) == 1:
        return next(iter(teachers))
    value = prompt.data_source if config.teacher_key == "data_source" else column_of(prompt, config.teacher_key)
    for name, teacher in teachers.items():
        if teacher.key == str(value):
            return name
    keys = ", ".join(str(teacher.key) for teacher in teachers.values())
    raise DataError(f"{prompt.origin} has the {config.teacher_key} {value!r}, but the teachers' keys are {keys}.")


def check_routing(config: DistillationConfig, prompts: Iterable[Prompt]) -> None:
    if len(config.teachers) > 1:
        for prompt in prompts:
            teacher_of(config, prompt)
