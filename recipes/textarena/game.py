"""A one-player game from textarena as an environment. A row holds only the seed of its game."""

import threading
from pathlib import Path

import textarena

# textarena seeds Python's global generator, and the episodes run in threads.
SEEDING = threading.Lock()


class Seeds(list):
    """Each of `data_files` is a range of seeds, as in `0-255`."""

    def __init__(self, data_files: list[str]) -> None:
        for source in data_files:
            first, last = map(int, Path(source).name.split("-"))  # It arrives as a whole path.
            self += [{"prompt": "The game gives the prompt.", "seed": seed} for seed in range(first, last + 1)]


class Game:
    def __init__(self, name: str = "GuessTheNumber-v0") -> None:
        self.game = textarena.make(f"{name}-raw")  # The raw form gives only the new messages.

    def reset(self, extra_info: dict) -> dict:
        with SEEDING:
            self.game.reset(num_players=1, seed=extra_info["seed"])
        return {"prompt": self._news()}

    def step(self, reply: str) -> tuple[str | None, float, bool]:
        done, _ = self.game.step(action=reply)
        if not done:
            return self._news(), 0.0, False
        rewards, _ = self.game.close()
        return None, rewards[0], True

    def _news(self) -> str:
        player, messages = self.game.get_observation()
        return "\n".join(text for sender, text, _ in messages if sender != player)
