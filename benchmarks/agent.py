"""Workload A's agent: a fixed number of turns, each answered with an observation that depends on the reply."""

import random
import zlib
from functools import cache

import aiohttp

TURNS, TURN_TOKENS, OBSERVATION_TOKENS = 6, 32, 150
# Each is one token.
WORDS = "the of and to in is that for it as with was on be by at this have from or one had not but what all".split()  # noqa: SIM905


def observation_for(reply):
    words = random.Random(reply).choices(WORDS, k=OBSERVATION_TOKENS)
    return {"role": "user", "content": " ".join(words)}


def next_history(messages, reply, forgets):
    """An agent that `forgets` keeps only its last reply's text, as a reasoning model's template does with thoughts."""
    if forgets:
        messages = [one | {"content": ""} if one["role"] == "assistant" else one for one in messages]
    return [*messages, {"role": "assistant", "content": reply}, observation_for(reply)]


@cache
def session():
    return aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(), connector=aiohttp.TCPConnector(limit=0))


async def agent(base_url, api_key, messages, forgets):
    replies = []
    for _ in range(TURNS):
        request = {"messages": messages, "max_tokens": TURN_TOKENS}
        headers = {"Authorization": f"Bearer {api_key}"}
        async with session().post(f"{base_url}/chat/completions", json=request, headers=headers) as response:
            response.raise_for_status()
            replies.append((await response.json())["choices"][0]["message"]["content"] or "")
        messages = next_history(messages, replies[-1], forgets)
    return zlib.crc32("".join(replies).encode()) % 1000 / 1000
