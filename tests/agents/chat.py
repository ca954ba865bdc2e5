"""A tiny chat model with one word for each token, and the settings that give it tools or an environment."""

import json
from pathlib import Path

import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.runs import MODEL, ROLLOUT
from tests.tiny import save_model

MULTI_TURN = f"{ROLLOUT}.multi_turn"
USER_CODE = Path(__file__).with_name("user_code.py")
SMALL_CODE = str(Path(__file__).with_name("small_code.py"))
ROLES = ["<user>", "<assistant>", "<tool>", "<system>"]
CALL = '<tool_call>{"name":"look","arguments":{}}</tool_call>'
WORDS = ["<pad>", "<eos>", *ROLES, CALL, "look", *"abcd"]
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}<{{ message.role }}> {{ message.content }} <eos> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)
END = "<|im_end|>"
DONE = f"Done{END}"


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def save_chat_model(folder, **shape):
    save_model(folder, vocab_size=len(WORDS), **shape)
    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"eos_token": "<eos>", "pad_token": "<pad>", "extra_special_tokens": ROLES}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=TEMPLATE, **special).save_pretrained(
        folder
    )
    return Path(folder)


def save_secrets(path, count=64, **columns):
    """Every prompt is the same, so the answer is only in what the tool or the environment says."""
    rows = [
        {"prompt": "look", "data_source": "secret", "reward_model": {"ground_truth": secret}}
        | {"extra_info": {"tools_kwargs": {"look": {"create_kwargs": {"secret": secret}}}}}
        | {name: values[row % len(values)] for name, values in columns.items()}
        for row, secret in zip(range(count), "abcd" * count, strict=False)
    ]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(path)


def chat_overrides(folder):
    """They follow `Tiny.overrides`."""
    rows = save_secrets(folder / "rows.jsonl")
    settings = [f"{MODEL}.path={save_chat_model(folder / 'model')}", "data.max_prompt_length=16"]
    settings += [f"data.{split}_files={rows}" for split in ("train", "val")]
    return [*settings, "data.max_response_length=30", f"{MULTI_TURN}.max_turn_length=3"]


def environment(name, **kwargs):
    settings = [
        f"{MULTI_TURN}.environment={{path: {USER_CODE}, name: {name}}}",
        "reward.custom_reward_function.path=null",
    ]
    return settings + [f"+{MULTI_TURN}.environment.kwargs.{key}={value}" for key, value in kwargs.items()]


def small_environment(name, **kwargs):
    """For the fixture `play`."""
    return {"path": SMALL_CODE, "name": name, "kwargs": kwargs}


def verl_tool(folder):
    schema = {"type": "function", "function": {"name": "look", "description": "Tells the secret."}}
    entry = {"class_name": "tests.agents.verl_code.Look", "config": {"type": "native"}, "tool_schema": schema}
    (folder / "tools.yaml").write_text(json.dumps({"tools": [entry]}))
    return [f"{MULTI_TURN}.tool_config_path={folder}/tools.yaml", f"{MULTI_TURN}.format=hermes"]
