"""Episodes with real tool processes, real templates and a real tokenizer, in which a script stands for the model."""

import asyncio
import logging
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.agents.chat import USER_CODE, chat_overrides
from verl_lite.config.schema import Config
from verl_lite.data.prompts import Prompt
from verl_lite.data.rows import parse_row
from verl_lite.episodes.agent import Agent
from verl_lite.preflight.agent import inspect_agent, read_catalog
from verl_lite.rollout.interface import Completion

CHATML = (
    "<|im_end|> <|endoftext|>",
    "<|im_start|>",
    "<tool_call> </tool_call> <tool_response> </tool_response> <think>",
)
# For each template: its stop tokens, its other special tokens, and added tokens that are not special.
FAMILIES = {
    **dict.fromkeys(("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_5_nothink", "smollm2"), CHATML),
    "llama3_1": ("<|eot_id|> <|eom_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|>", ""),
    "phi3": ("<|end|> <|endoftext|>", "<|user|> <|assistant|>", ""),
    "glm4_7": ("<|user|> <|observation|>", "<|assistant|> <|system|> [gMASK] <sop>", CHATML[2]),
    "gemma3": ("<end_of_turn> <eos>", "<start_of_turn>", ""),
    "glm4moe": ("<|user|> <|observation|>", "<|assistant|> <|system|> [gMASK] <sop>", CHATML[2]),
    "gptoss": ("<|return|> <|call|>", "<|start|> <|end|> <|channel|> <|message|> <|constrain|>", ""),
}


@cache
def tokenizer_of(family):
    """A byte-level BPE that has learned the template's own text, so that it merges across the edges of messages."""
    template = Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{family}.jinja").read_text()
    stops, special, added = map(str.split, FAMILIES[family])
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    alphabet, lessons = pre_tokenizers.ByteLevel.alphabet(), ["user\n5\n", "\n\nGo on", "assistant\n", "\n\n"] * 9
    trainer = trainers.BpeTrainer(vocab_size=280, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator(lessons, trainer)
    bpe.add_tokens([AddedToken(token, normalized=False) for token in added])
    bpe.add_special_tokens([*stops, *special])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bpe, chat_template=template, bos_token="<bos>", eos_token=stops[-1]
    )


def config_with(length=4000, template_kwargs=(), **multi_turn):
    data = {
        "max_prompt_length": 4000,
        "max_response_length": length,
        "apply_chat_template_kwargs": dict(template_kwargs),
    }
    return Config(data=data, actor_rollout_ref={"rollout": {"multi_turn": multi_turn}})


@cache
def catalog_of(**files):
    return read_catalog(config_with(environment={"path": str(USER_CODE)}, **files))


@dataclass
class Play:
    config: Config
    tokenizer: object
    setup: object
    agent: Agent

    def prompt(self, number=1, **columns):
        row = parse_row({"prompt": "What is it?"} | columns, self.config.data)
        (ids,) = self.setup.template.tokenize([self.setup.template.render(row)])
        return Prompt(**vars(row), ids=np.array(ids, np.int32), origin=f"train.jsonl, row {number}")

    async def episode(self, prompt, turns):
        """A turn is text, or a list of pieces that are tokenized apart, or a number of seconds to take."""

        def new_generate():
            remaining = list(turns)

            async def generate(context, room):
                turn = remaining.pop(0)
                await asyncio.sleep(turn if isinstance(turn, float) else 0)
                turn = "waited<|im_end|>" if isinstance(turn, float) else turn
                pieces = turn if isinstance(turn, list) else [turn]
                tokens = np.concatenate(self.tokenizer(pieces, add_special_tokens=False).input_ids)[:room]
                reason = "stop" if tokens[-1] in self.setup.template.end_tokens else "length"
                completion = Completion(0, tokens, -np.ones(len(tokens)), np.zeros(len(tokens), int), reason)
                return completion, self.tokenizer.decode(tokens, skip_special_tokens=True)

            return generate

        return await self.agent.run(prompt, new_generate)

    def run(self, *turns, **columns):
        return self.run_all([(turns, columns)])[0]

    def run_all(self, scripts):
        async def together():
            prompts = [self.prompt(number + 1, **columns) for number, (_, columns) in enumerate(scripts)]
            return await asyncio.gather(*map(self.episode, prompts, (turns for turns, _ in scripts)))

        return asyncio.run(together())


@pytest.fixture
def play():
    agents = []

    def make(family="qwen2_5", tools=True, environment=None, **settings):
        files = {"function_tool_path": str(USER_CODE)} if tools else {}
        files |= {name: settings.pop(name) for name in list(settings) if name.endswith("_path")}
        if environment is not None:
            settings["environment"] = {"path": str(USER_CODE), "name": "Scripted"} | environment
        config, tokenizer = config_with(**files, **settings), tokenizer_of(family)
        stops = tuple(tokenizer.convert_tokens_to_ids(FAMILIES[family][0].split()))
        setup = inspect_agent(config, catalog_of(**files), tokenizer, stops)
        agents.append(Agent(config, setup))
        return Play(config, tokenizer, setup, agents[-1])

    yield make
    for agent in agents:
        agent.close()


@pytest.fixture
def warnings(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("verl_lite"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("verl_lite"), "propagate", False)
    return caplog


@pytest.fixture(scope="session")
def chat(tmp_path_factory):
    return chat_overrides(tmp_path_factory.mktemp("chat"))
