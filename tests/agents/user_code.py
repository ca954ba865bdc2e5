"""Tools, environments and rewards as a user would write them. Only supervised processes import this file."""

import asyncio
import ctypes
import os
import re
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path
from typing import Literal

import verl_lite


@verl_lite.function_tool
def add(a: int, b: int = 0) -> int:
    """Adds two numbers.

    Args:
        a: The first.
    """
    return a + b


@verl_lite.function_tool
async def echo(text: str, style: Literal["plain", "pair"] = "plain"):
    """Says it back."""
    return text if style == "plain" else (1.5, 2.5)


@verl_lite.function_tool
def act(how: str, where: str = "") -> str:
    """Misbehaves."""
    if how == "leak":
        children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
        return " ".join(str(child.pid) for child in children)
    if how == "meet":  # It returns only when 40 calls run at once.
        Path(where, f"{os.getpid()}-{threading.get_native_id()}").touch()
        while len(os.listdir(where)) < 40:
            time.sleep(0.05)
    if how == "count":
        (mine := Path(where, f"{os.getpid()}-{threading.get_native_id()}")).touch()
        time.sleep(0.1)
        others = len(os.listdir(where))
        mine.unlink()
        return str(others)
    return misbehave(how)


@verl_lite.function_tool
async def wait_forever(blocks: bool) -> str:
    """Never answers."""
    time.sleep(600 * blocks)
    await asyncio.sleep(600)


@verl_lite.function_tool
async def offload(how: str) -> str:
    """Misbehaves in a thread of its own."""
    return await asyncio.to_thread(misbehave, how)


def misbehave(how):
    time.sleep(0.3 if how == "slow" else 0.1)
    match how:
        case "hang":
            time.sleep(600)
        case "spin":
            re.match("(a+)+$", "a" * 60 + "b")
        case "segfault":
            ctypes.string_at(0)
        case "exit":
            os._exit(7)
        case "sys.exit":
            sys.exit(0)
        case "raise":
            raise KeyError("oops")
        case "huge":
            return 9**9999
        case "flood":
            return "x" * 100_000_000
    return "fine"


@verl_lite.register_tool_parser("shout")
def shout(text):
    return [{"name": "echo", "arguments": {"text": word}} for word in text.split() if word.isupper()]


class Scripted:
    """It returns what the row says, and notes each call in a file."""

    def __init__(self, log=None, deck=None):
        assert deck is None or deck.pop() == 3
        self.log, self.thread = log, threading.get_ident()

    def reset(self, extra_info):
        self.script, self.name = list(extra_info["script"]), extra_info.get("name")
        self.note("reset")
        return extra_info.get("first")

    def step(self, reply):
        assert threading.get_ident() == self.thread
        result = self.script.pop(0)
        return (misbehave(result), 0, False) if isinstance(result, str) else result

    def close(self):
        self.note("close")

    def note(self, event):
        if self.log:
            with open(self.log, "a") as file:
                print(event, self.name, file=file)


class Riddle:
    """It says the secret after any first turn, and then wants it back."""

    async def reset(self, ground_truth):
        self.secret, self.has_told = ground_truth, False

    async def step(self, reply):
        if self.has_told:
            return None, reply.split()[:1] == [self.secret], True
        self.has_told = True
        return self.secret, 0, False


class Chatty:
    """Its first observation, its replies, their rewards and the number of turns all vary."""

    def __init__(self, random_start=False):
        self.random_start, self.turns = random_start, 0

    def reset(self, ground_truth):
        return "abcd"[os.urandom(1)[0] % 4] if self.random_start else ground_truth

    def step(self, reply):
        self.turns, number = self.turns + 1, zlib.crc32(reply.encode())
        return " ".join("abcd"[number % 4 :]), number % 10 / 10, self.turns >= 2 + number % 3


class Hangs:
    def step(self, reply):
        misbehave("hang")


class WantsMore:
    def reset(self, prompt_text): ...

    def step(self, reply): ...


def said_the_secret(messages, ground_truth):
    looked = any(message["role"] == "tool" and message["content"] == ground_truth for message in messages)
    return float(
        looked and messages[-1]["role"] == "assistant" and messages[-1]["content"].split()[:1] == [ground_truth]
    )


def report(solution_str, extra_info, messages):
    known = {name: extra_info.get(name) for name in ("tool_rewards", "num_turns", "looks", "unreleased")}
    return {"score": 2.0, "seen": solution_str, "roles": [message["role"] for message in messages]} | known


class Waits:
    """The episodes with the secret "a" go on only when another one has ended, two turns later."""

    def __init__(self, flag):
        self.flag, self.turns = Path(flag), 0

    def reset(self, ground_truth):
        self.waits = ground_truth == "a"

    def step(self, reply):
        self.turns += 1
        while self.waits and not self.flag.exists():
            time.sleep(0.05)
        if self.turns == 3:
            self.flag.touch()
        return "b", 0, self.turns == 3
