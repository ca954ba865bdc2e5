"""The calculator task as a plain loop around OpenAI's client. It would run against any server."""

import re

from openai import AsyncOpenAI

shared = AsyncOpenAI()  # Building a client takes tens of milliseconds, so the episodes share this one.


async def agent(base_url: str, api_key: str, model: str, messages: list[dict], ground_truth: str) -> dict:
    client = shared.with_options(base_url=base_url, api_key=api_key)

    async def ask() -> str:
        response = await client.chat.completions.create(model=model, messages=messages, max_tokens=16)
        return response.choices[0].message.content or ""

    reply = await ask()
    result = None
    product = re.search(r"\[\s*(\d+)\s*\*\s*(\d+)\s*\]", reply)
    if product:
        result = str(int(product[1]) * int(product[2]))
        messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": result}]
        reply = await ask()

    looked_up = result == ground_truth
    answered = "[" not in reply and re.findall(r"\d+", reply.replace(",", ""))[-1:] == [ground_truth]
    return {"score": 0.5 * looked_up + 0.5 * answered, "acc": answered, "called": looked_up}
