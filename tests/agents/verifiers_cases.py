"""A verifiers environment that goes wrong in several ways. Run as a program, it prints what each episode gave."""

import asyncio
import json
import os

import httpx
import openai
import verifiers
from datasets import Dataset

from verl_lite.config.multi_turn import AgentConfig
from verl_lite.tools.calls import AgentTask
from verl_lite.tools.discard import DiscardEpisode
from verl_lite.tools.verifiers_agent import VerifiersAgent

CASES = ("right", "unread", "no judge", "no sandbox")


class SandboxGone(verifiers.SandboxError):
    pass


class Environment(verifiers.SingleTurnEnv):
    async def setup_state(self, state):
        if state["info"]["case"] == "no sandbox":
            raise SandboxGone
        return state


def reward(completion, answer):
    return completion[-1].content == answer


async def judged(info):
    await asyncio.sleep(0.01)
    if info["case"] == "no judge":
        raise RuntimeError("The judge did not answer.") from ConnectionRefusedError()
    return 1 / (info["case"] != "unread")


def load_environment():
    rubric = verifiers.Rubric([reward, judged], weights=[2, 0.5])
    rows = Dataset.from_list([{"question": "?", "answer": "7"}])
    return Environment(dataset=rows, rubric=rubric, sampling_args={"stop": ["</answer>"]})


async def main():
    requests = []

    def reply(request):
        requests.append(json.loads(request.content))
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", "content": "7"}}
        head = {"id": "1", "object": "chat.completion", "created": 0, "model": "policy"}
        return httpx.Response(200, json=head | {"choices": [choice]})

    async def play(case):
        columns = {"answer": "a worked solution", "info": {"case": case}}
        messages = [{"role": "user", "content": "?"}]
        try:
            return await agent(AgentTask("http://127.0.0.1/v1", "k", "policy", messages, "mine", "7", {}, columns))
        except DiscardEpisode as error:
            return str(error)

    os.environ["OPENAI_API_KEY"] = "unused"
    agent = VerifiersAgent(AgentConfig(verifiers="tests.agents.verifiers_cases"))
    agent._client = openai.AsyncOpenAI(http_client=httpx.AsyncClient(transport=httpx.MockTransport(reply)))
    print(json.dumps([*await asyncio.gather(*map(play, CASES)), requests[0]["stop"]]))


if __name__ == "__main__":
    asyncio.run(main())
