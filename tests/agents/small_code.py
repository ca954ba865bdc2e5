"""Tools with written schemas, which load at once, and environments. Only supervised processes import this file."""

import asyncio
import dataclasses
import os
import signal
import subprocess
import time
from pathlib import Path

import verl_lite


def tool(description="Does what it is asked."):
    return verl_lite.function_tool(schema={"function": {"description": description}})


@dataclasses.dataclass
class Point:
    x: int


@tool(f"Its key is {os.environ.get('SEARCH_API_KEY')}.")
def give(source: str):
    import numpy as np

    return eval(source, globals() | {"np": np})


@tool()
def fetch(query: str):
    raise ConnectionError(f"Max retries exceeded with url: /v1?q=rain&{query} (Caused by a timeout)")


@tool()
def look():
    raise ConnectionRefusedError("The service is down.")


@tool()
def discard():
    raise verl_lite.DiscardEpisode("The sandbox is full.")


@tool()
def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


@tool()
def wait(seconds: float):
    time.sleep(seconds)
    return "waited"


@tool()
def leave_children(path: str, crashes: bool):
    """One has a session and an environment of its own. The other is a daemon, whose parent has ended."""
    child = subprocess.Popen(["/bin/sleep", "600"], start_new_session=True, env={})
    daemon = subprocess.check_output("sleep 600 >/dev/null 2>&1 & echo $!", shell=True, start_new_session=True)
    Path(path).write_text(f"{child.pid} {int(daemon)}")
    if crashes:
        os._exit(1)
    return 0


@verl_lite.register_tool_parser("always")
def always(text):
    return [{"name": "look"}]


class Evaluates:
    """Each method returns what the row's source for it evaluates to."""

    def reset(self, extra_info):
        self.steps = list(extra_info["steps"])
        return eval(extra_info.get("first", "None"))

    def step(self, reply):
        return give(self.steps.pop(0))


class Repeats:
    def step(self, reply):
        return f"({reply})", 0, reply == "Done"


class Listens:
    def step(self, reply, reasoning):
        return f"({reasoning}/{reply})", 0, reply == "Done"


class Holds:
    """While it is open, a file in the folder stands for what it holds."""

    def __init__(self, folder, step_s=0, close_s=0):
        self.path = Path(folder, f"{os.getpid()}-{id(self)}")
        self.path.touch()
        self.step_s = step_s
        self.close_s = close_s

    async def step(self, reply):
        self.path.write_text("in step")
        await asyncio.sleep(self.step_s)
        return None, len(os.listdir(self.path.parent)), True

    async def close(self):
        await asyncio.sleep(self.close_s)
        self.path.unlink()


class Discards:
    def step(self, reply):
        discard()
