"""The real server on a thread of its own, with one episode in which a script stands for the model."""

import asyncio
import threading
from contextlib import ExitStack
from dataclasses import dataclass

import anthropic
import openai
import pytest

from tests.agents.scripted import Script, config_with, stops_of, tokenizer_of
from verl_lite.endpoint.server import Endpoint
from verl_lite.endpoint.transcript import Rules, Transcript
from verl_lite.endpoint.turns import chains
from verl_lite.preflight.outside_agent import inspect_outside_agent
from verl_lite.tools.calls import Catalog


@dataclass
class Served:
    base_url: str
    key: str
    transcript: Transcript
    script: Script
    tokenizer: object
    ignored: list
    openai: openai.OpenAI
    anthropic: anthropic.Anthropic
    end: object

    def context(self, turn=-1):
        return self.tokenizer.decode(self.script.contexts[turn])

    @property
    def chain_lengths(self):
        return [len(chain) for chain in chains(self.transcript.turns)]

    def chat(self, messages, **options):
        return self.openai.chat.completions.create(model="any", messages=messages, **options).choices[0]


@pytest.fixture(scope="module")
def server():
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    endpoint = Endpoint("127.0.0.1", "policy", max_pixels=10_000)
    asyncio.run_coroutine_threadsafe(endpoint.start(), loop).result()
    # The clients check each answer against their own types of the real APIs.
    options = {"base_url": endpoint.base_url, "api_key": "none", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(**options) as one, anthropic.Anthropic(**options) as other:
        yield loop, endpoint, one, other
    asyncio.run_coroutine_threadsafe(endpoint.stop(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def serve(server):
    loop, endpoint, openai_client, anthropic_client = server
    episodes = ExitStack()

    async def close():
        episodes.close()

    def end():
        asyncio.run_coroutine_threadsafe(close(), loop).result()

    def start(*turns, family="qwen3", context=8000, most_turns=9, **settings):
        tokenizer = tokenizer_of(family)
        config = config_with(agent={"command": "true"}, **settings)
        setup = inspect_outside_agent(config, Catalog({}), tokenizer, stops_of(family))
        script = Script(turns, tokenizer, setup.template.end_tokens)
        ignored = []

        async def parse(text, schemas):
            return setup.parser.parse(text, schemas, before="")

        transcript = Transcript(Rules(setup, "policy", context, most_turns, ignored.append), script, parse)
        key = episodes.enter_context(endpoint.serving(transcript))
        clients = [client.with_options(api_key=key) for client in (openai_client, anthropic_client)]
        return Served(endpoint.base_url, key, transcript, script, tokenizer, ignored, *clients, end)

    yield start
    end()
