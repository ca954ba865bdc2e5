"""What the endpoint adds to an agent's turn, with an engine that answers at once and SmolLM2's tokenizer."""

import asyncio
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from statistics import median

import aiohttp
import numpy as np
from transformers import AutoTokenizer

from benchmarks.measure import print_table, run_parts
from tests.agents.scripted import config_with
from verl_lite.endpoint.server import Endpoint
from verl_lite.endpoint.transcript import Rules, Transcript
from verl_lite.preflight.outside_agent import inspect_outside_agent
from verl_lite.rollout.interface import Completion
from verl_lite.tools.calls import Catalog
from verl_lite.utils.open_files import allow_more_open_files

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REPLY = "I will look at the next page now. " * 4
OBSERVATION = "The page says that the answer lies on a later page of this book. " * 11
USUAL_TURNS = 6


class InstantEngine:
    """It holds the first requests until every episode has made one, which proves that all are open at once."""

    def __init__(self, tokenizer, episodes):
        self._tokens = np.array([*tokenizer.encode(REPLY), tokenizer.eos_token_id])
        self._missing = episodes
        self._all_are_open = asyncio.Event()

    async def __call__(self, context, room, stop=()):
        self._missing -= 1
        if not self._missing:
            self._all_are_open.set()
        await self._all_are_open.wait()
        return Completion(0, self._tokens, {}, "stop"), REPLY


async def play(session, base_url, key, turns):
    """Returns each turn's seconds and the bytes of its messages."""
    messages = []
    measures = []
    for _ in range(turns):
        messages.append({"role": "user", "content": OBSERVATION})
        start = time.perf_counter()
        request = {"json": {"messages": messages}, "headers": {"Authorization": f"Bearer {key}"}}
        async with session.post(f"{base_url}/chat/completions", **request) as response:
            reply = (await response.json())["choices"][0]["message"]
        measures.append((time.perf_counter() - start, sum(len(one["content"]) for one in messages)))
        messages.append(reply)
    return measures


def run_agents(base_url, keys, turns, at_once):
    async def run():
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), raise_for_status=True) as session:
            episodes = [play(session, base_url, key, turns) for key in keys]
            return await asyncio.gather(*episodes) if at_once else [await episode for episode in episodes]

    allow_more_open_files()
    return asyncio.run(run())


async def serve(episodes, turns, at_once):
    """The agents run in another process. Returns their measures, and this process's CPU seconds for a turn."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    config = config_with(agent={"command": "true"}, tool_prompt="system")
    setup = inspect_outside_agent(config, Catalog({}), tokenizer, (tokenizer.eos_token_id,))
    rules = Rules(setup, "policy", context_length=10**6, most_turns=turns, note_ignored=print)
    engine = InstantEngine(tokenizer, episodes if at_once else 1)
    endpoint = Endpoint("127.0.0.1", "policy", config.data.max_image_pixels)
    await endpoint.start()
    with ExitStack() as live, ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as agents:
        keys = [live.enter_context(endpoint.serving(Transcript(rules, engine, None))) for _ in range(episodes)]
        start = time.process_time()
        measures = await asyncio.wrap_future(agents.submit(run_agents, endpoint.base_url, keys, turns, at_once))
        cpu_seconds = time.process_time() - start
    await endpoint.stop()
    return measures, cpu_seconds / (episodes * turns)


def many_episodes(_folder):
    """2,048 episodes of 6 turns, all open at once. The endpoint's CPU time for a turn."""
    measures, seconds = asyncio.run(serve(2048, USUAL_TURNS, at_once=True))
    print_table(["Episodes at once", "ms a turn"], [[len(measures), f"{seconds * 1000:.2f}"]])


def long_history(_folder):
    """One episode at a time, as its client sees it: the median of 50, at the 6th turn and at the 60th."""
    measures, _ = asyncio.run(serve(50, 10 * USUAL_TURNS, at_once=False))
    rows = []
    for turn in (USUAL_TURNS, 10 * USUAL_TURNS):
        seconds = median(episode[turn - 1][0] for episode in measures)
        rows.append([turn, f"{measures[0][turn - 1][1]:,}", f"{seconds * 1000:.2f}"])
    print_table(["Turn", "Characters in the request", "ms"], rows)


if __name__ == "__main__":
    run_parts([many_episodes, long_history], __doc__)
