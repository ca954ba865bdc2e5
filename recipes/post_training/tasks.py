"""Two of the recipe's tasks, and the conversations for its warm start: `python tasks.py FILE`."""

import json
import random
import sys
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

DEMONSTRATIONS = 30
PASSWORDS = {
    "train": "apple river stone cloud tiger candle window garden silver pencil orange winter bridge forest".split(),  # noqa: SIM905
    "val": "lemon mountain rabbit mirror copper summer island basket".split(),  # noqa: SIM905
}


def products(split: str) -> Iterator[dict]:
    """The model cannot multiply such numbers itself. Held-out rows have factors that no training row has."""
    draw = random.Random(split)
    while True:
        left = draw.randrange(100, 1000)
        right = draw.randrange(11, 100)
        if (left % 5 == 0) == (split == "val"):
            system = {"role": "system", "content": "You have a calculator."}
            question = {"role": "user", "content": f"What is {left} * {right}?"}
            yield {"prompt": [system, question], "reward_model": {"ground_truth": str(left * right)}}


def doors(split: str) -> Iterator[dict]:
    draw = random.Random(split)
    while True:
        yield {
            "prompt": [{"role": "system", "content": "Reply with one word."}],
            "words": draw.sample(PASSWORDS[split], 2),
        }


class Doors:
    """Each of two doors opens to its password, and best to the password alone."""

    def reset(self, extra_info: dict) -> str:
        self.words = list(extra_info["words"])
        return self.ask()

    def step(self, reply: str) -> tuple[str, float, bool]:
        word = self.words.pop(0)
        reward = 0.25 * (word in reply.lower()) + 0.25 * (reply.lower().strip(' ".!') == word)
        return self.ask() if self.words else "", reward, not self.words

    def ask(self) -> str:
        return f'The password is "{self.words[0]}". Say it.'


def demonstration(row: dict) -> dict:
    expression = row["prompt"][-1]["content"].removeprefix("What is ").removesuffix("?")
    product = row["reward_model"]["ground_truth"]
    call = {"type": "function", "function": {"name": "calculator", "arguments": {"expression": expression}}}
    turns = [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": product},
        {"role": "assistant", "content": f"It is {product}."},
    ]
    return {"messages": row["prompt"] + turns}


def without_a_tool(word: str) -> dict:
    """Shown only calls, the model would answer every question with one."""
    question = {"role": "user", "content": f"How many letters has {word}?"}
    answer = {"role": "assistant", "content": f"The word {word} has {len(word)} letters."}
    return {"messages": [{"role": "system", "content": ""}, question, answer]}


if __name__ == "__main__":
    file = Path(sys.argv[1])
    file.parent.mkdir(parents=True, exist_ok=True)
    rows = list(map(demonstration, islice(products("demonstrations"), DEMONSTRATIONS)))
    rows += map(without_a_tool, PASSWORDS["train"][:10])
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
