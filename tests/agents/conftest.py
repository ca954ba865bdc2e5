"""Episodes with real tool processes, real templates and a real tokenizer, in which a script stands for the model."""

import asyncio
import logging
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest

from tests.agents.chat import USER_CODE, chat_overrides
from tests.agents.scripted import Script, config_with, stops_of, tokenizer_of
from verl_lite.config.schema import Config
from verl_lite.data.prompts import Prompt
from verl_lite.data.rows import parse_row
from verl_lite.episodes.agent import Agent
from verl_lite.preflight.agent import inspect_agent, read_catalog
from verl_lite.preflight.outside_agent import inspect_outside_agent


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
        return await self.agent.run(prompt, lambda: Script(turns, self.tokenizer, self.setup.template.end_tokens))

    def run(self, *turns, **columns):
        return self.run_all([(turns, columns)])[0]

    def run_all(self, scripts):
        async def together():
            prompts = [self.prompt(number + 1, **columns) for number, (_, columns) in enumerate(scripts)]
            await self.agent.start_serving()
            try:
                return await asyncio.gather(*map(self.episode, prompts, (turns for turns, _ in scripts)))
            finally:
                await self.agent.stop_serving()

        return asyncio.run(together())


@pytest.fixture
def play():
    agents = []

    def make(family="qwen2_5", tools=True, environment=None, own_catalog=False, **settings):
        files = {"function_tool_path": str(USER_CODE)} if tools else {}
        files |= {name: settings.pop(name) for name in list(settings) if name.endswith("_path")}
        if environment is not None:
            settings["environment"] = {"path": str(USER_CODE), "name": "Scripted"} | environment
        config, tokenizer = config_with(**files, **settings), tokenizer_of(family)
        if "agent" in settings:
            setup = inspect_outside_agent(config, read_catalog(config), tokenizer, stops_of(family))
        else:
            catalog = read_catalog(config) if own_catalog else catalog_of(**files)
            setup = inspect_agent(config, catalog, tokenizer, stops_of(family))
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
