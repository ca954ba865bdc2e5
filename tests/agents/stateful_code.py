"""A stateful tool, and an environment that brings its own prompt and tools."""

import sqlite3
from pathlib import Path

import verl_lite


class Notebook:
    def reset(self, extra_info):
        self.database = sqlite3.connect(":memory:")  # It may be used only by the thread that made it.
        self.database.execute("create table notes (text)")
        self.log = extra_info.get("log")

    @verl_lite.function_tool
    def note(self, text: str) -> list[str]:
        """Keep a note, and list them all."""
        self.database.execute("insert into notes values (?)", [text])
        return [text for (text,) in self.database.execute("select text from notes")]

    def close(self):
        self.database.close()
        if self.log:
            Path(self.log).write_text("closed")


class Corridor:
    def reset(self, ground_truth):
        self.place = 0
        return {
            "prompt": [{"role": "system", "content": "Walk."}, {"role": "user", "content": f"Go to {ground_truth}."}]
        }

    @verl_lite.function_tool
    async def walk(self, steps: int) -> int:
        """Go forward."""
        self.place += steps
        return self.place

    def step(self, reply):
        return None, self.place == 3, True, {"distance": self.place, "mood": "fine"}


class Room:
    def step(self, reply):
        return None, 0, True
