"""Checks the reward model: a classifier, one of whose logits is the score, or a language model as a judge."""

from importlib.util import find_spec

from verl_lite.config.schema import Config
from verl_lite.data.tokenizer import load_tokenizer
from verl_lite.errors import ConfigError, ModelError
from verl_lite.models.facts import RewardModelFacts
from verl_lite.models.loading import load_model_config
from verl_lite.preflight.models import inspect_model, stop_tokens
from verl_lite.preflight.outside_agent import inspect_outside_agent
from verl_lite.run.context import JudgeSetup
from verl_lite.tools.calls import Catalog

KEY = "reward.reward_model"


def settle_reward_model(config: Config) -> Config:
    settings = config.reward.reward_model
    if not settings.enable or not settings.model_path or settings.generative is not None:
        return config
    try:
        kinds = load_model_config(settings.source).architectures or []
    except Exception:  # `inspect_model` meets the same error later, and explains it.
        kinds = []
    generates = any(kind.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for kind in kinds)
    return config.with_values({f"{KEY}.generative": generates})


def inspect_judge(config: Config) -> JudgeSetup:
    settings = config.reward.reward_model
    if find_spec("aiohttp") is None:
        raise ConfigError('A judge needs aiohttp. Run pip install ".[agents]" in the verl_lite checkout.')
    model = inspect_model(settings.as_a_judge, f"{KEY}.model_path")
    tokenizer = load_tokenizer(settings.source.path, settings.trust_remote_code)
    if not tokenizer.chat_template:
        raise ModelError(
            f"{KEY}.model_path={settings.model_path} is not a sequence classifier, and a judge needs a chat template."
        )
    # The policy's template, tools and pictures are none of the judge's.
    plain = Config().with_values({"data.template_date": config.data.template_date})
    chat = inspect_outside_agent(plain, Catalog({}), tokenizer, stop_tokens(model, tokenizer))
    return JudgeSetup(model, chat, min(settings.rollout.context, model.context or settings.rollout.context))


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
