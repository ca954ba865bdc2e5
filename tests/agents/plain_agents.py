"""Agents that use only the standard library, so that their processes start quickly. None imports verl_lite."""

import contextlib
import json
import os
import signal
import sys
import time
import urllib.request
from pathlib import Path


def ask(base_url, api_key, messages):
    body = json.dumps({"messages": messages}).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {api_key}"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)["choices"][0]["message"]


def agent(base_url, api_key, messages, does=None, returns=None, level=None):
    """The row's columns say how it behaves."""
    if does == "nothing":
        return 1
    reply = ask(base_url, api_key, messages)
    while does == "goes on":
        messages += [reply, {"role": "user", "content": "More. " * 20}]
        reply = ask(base_url, api_key, messages)
    if does == "delegates":
        ask(base_url, api_key, [{"role": "user", "content": "Help."}])
        ask(base_url, api_key, [*messages, reply, {"role": "user", "content": "And?"}])
    if does == "raises late":
        try:
            ask(base_url, api_key, [{"role": "user", "content": "More. " * 9000}])
        finally:
            ask(base_url, api_key, messages)
    if does == "asks again and raises":
        ask(base_url, api_key, [{"role": "user", "content": "Help."}])
        raise KeyError("no such file")
    if does == "hangs":
        time.sleep(600)
    if does == "raises":
        raise KeyError("no such file")
    if does == "reads keys":
        return {name: os.environ.get(name) for name in ("OPENAI_API_KEY", "GROQ_API_KEY", "OPENAI_BASE_URL")}
    return returns


def forgetful(base_url, api_key, messages, ground_truth, number=None, die_once=None, first_row_waits_for=None):
    """Three turns. In half of the rows, it drops its history before the last."""
    for turn in range(3):
        reply = ask(base_url, api_key, messages)
        messages += [reply, {"role": "user", "content": ground_truth}]
        if turn == 1 and ground_truth in "ab":
            messages = [{"role": "user", "content": f"look {ground_truth}"}]
        while number == 0 and first_row_waits_for and not Path(first_row_waits_for).exists():
            time.sleep(0.02)
        if die_once and ground_truth == "c":
            with contextlib.suppress(FileExistsError):
                Path(die_once).touch(exist_ok=False)
                os.kill(os.getpid(), signal.SIGKILL)
    return {
        "score": len(reply["content"]) / 10 + (ground_truth in reply["content"]),
        "row": number,
        "node": os.environ.get("RAY_RAYLET_PID", "the driver's"),
    }


def reasoner(base_url, api_key, messages):
    """Four turns, with long observations. Only its last reply keeps its text."""
    for _ in range(4):
        reply = ask(base_url, api_key, messages)
        messages = [one | {"content": ""} if one["role"] == "assistant" else one for one in messages]
        messages += [reply, {"role": "user", "content": "a b c d " * 5 + reply["content"]}]
    return len(reply["content"])


def needs_a_column(api_key, difficulty):
    return 0


def takes_no_key(messages):
    return 0


if __name__ == "__main__":
    row = json.loads(Path(os.environ["VERL_LITE_ROW"]).read_text())
    question = {"role": "user", "content": sys.stdin.read()}
    answer = ask(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], [question])["content"]
    if row["ground_truth"] == "exit":
        sys.exit("It broke.")
    print(answer)
    if row["ground_truth"]:
        score = json.dumps({"score": answer == row["ground_truth"], "words": 1})
        Path(os.environ["VERL_LITE_SCORE"]).write_text(answer if row["ground_truth"] == "as said" else score)
