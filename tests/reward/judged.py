"""Reward functions over a group, and one that calls a judge as verl's examples do."""

import asyncio
import time

import aiohttp


def rank(solution_strs, uids, splits):
    (uid,) = set(uids)
    order = sorted(solution_strs)
    return [
        {"score": order.index(text), "size": len(order), "its_uid": uid, "its_split": splits[0]}
        for text in solution_strs
    ]


def alone(solution_str, uid):
    return {"score": 0.5, "uid_alone": uid}


def question_about(response):
    """In words that the judge knows."""
    return [{"role": "user", "content": " ".join(["look", *(word for word in response.split() if word in "abcd")])}]


async def ask(address, **request):
    async with (
        aiohttp.ClientSession() as session,
        session.post(f"http://{address}/v1/chat/completions", json=request) as response,
    ):
        return response.status, await response.json()


async def compute_score(
    data_source, solution_str, ground_truth, extra_info, reward_router_address, reward_model_tokenizer
):
    messages = question_about(solution_str)
    _, greedy = await ask(reward_router_address, messages=messages, temperature=0, max_tokens=4)
    _, sampled = await ask(reward_router_address, messages=messages)
    verdict = greedy["choices"][0]["message"]["content"]
    return {
        "score": len(reward_model_tokenizer.encode(verdict or "")),
        "verdict": verdict,
        "sampled_tokens": sampled["usage"]["completion_tokens"],
        "without_the_secret": (await ask(reward_router_address.partition("/")[0], messages=messages))[0],
        "too_cold": (await ask(reward_router_address, messages=messages, temperature=-1))[0],
    }


def hangs(reward_router_address):
    time.sleep(600)


async def keeps_asking(reward_router_address):
    while True:
        await ask(reward_router_address, messages=question_about("a"), max_tokens=1)
        await asyncio.sleep(0.2)
