"""Checks the reward model, and settles which of its logits is the score."""

from verl_lite.config.schema import Config
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.errors import ModelError
from verl_lite.models.facts import RewardModelFacts
from verl_lite.preflight.models import inspect_model

KEY = "reward.reward_model"


def inspect_reward_model(config: Config) -> RewardModelFacts:
    settings = config.reward.reward_model
    model = inspect_model(settings.source, f"{KEY}.model_path")
    kinds = model.whole_config.architectures or []
    if kinds and not any("Classification" in kind or "Reward" in kind for kind in kinds):
        raise ModelError(f"{KEY}.model_path={settings.model_path} is a {kinds[0]}, not a sequence classifier.")
    names = [name for _, name in sorted(model.whole_config.id2label.items())]
    if settings.label in names:
        label = names.index(settings.label)
    elif isinstance(settings.label, int) and -len(names) <= settings.label < len(names):
        label = settings.label % len(names)
    else:
        raise ModelError(f"{KEY}.label={settings.label} is none of the model's labels: {dict(enumerate(names))}.")
    tokenizer = load_tokenizer(settings.source.path, settings.trust_remote_code)
    tokenizer.truncation_side = "left"  # The response is at the end.
    max_length = min(filter(None, [settings.max_length, model.context, tokenizer.model_max_length, 1 << 30]))
    which = f" of label {label} ({names[label]})" if len(names) > 1 else ""
    return RewardModelFacts(model, tokenizer, label, max_length, f"{settings.model_path}, the {settings.output}{which}")
