"""Draws pictures of one to four circles, and writes the rows that ask for their number: python draw.py FOLDER"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

SIDE = 512
COLOURS = ("red", "green", "blue", "orange", "purple", "black")
COUNTS = (1, 2, 3, 4)
SPLITS = {"train": 128, "test": 32}
QUESTION = "<image>How many circles are there?"


def draw(count: int, rng: random.Random) -> Image.Image:
    """Each circle has a cell of its own in a grid of 3 x 3, so that none overlap."""
    image = Image.new("RGB", (SIDE, SIDE), "white")
    cell = SIDE // 3
    for place in rng.sample(range(9), count):
        row, column = divmod(place, 3)
        centre = [(index + 0.5) * cell + rng.uniform(-15, 15) for index in (column, row)]
        ImageDraw.Draw(image).circle(centre, rng.uniform(35, 65), fill=rng.choice(COLOURS))
    return image


def write_rows(path: Path, rows: list[dict]) -> None:
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_task(folder: Path) -> None:
    rng = random.Random(0)
    (folder / "pictures").mkdir(parents=True, exist_ok=True)
    for split, size in SPLITS.items():
        rows = []
        for number in range(size):
            count = COUNTS[number % len(COUNTS)]
            name = f"pictures/{split}-{number}.png"
            draw(count, rng).save(folder / name)
            rows.append({"prompt": QUESTION, "images": [name], "answer": str(count), "data_source": "circles"})
        write_rows(folder / f"{split}.jsonl", rows)

    # The test rows with each other's pictures. No model can do better on these than by chance.
    pictures = [row["images"] for row in rows]
    rng.shuffle(pictures)
    shuffled = [row | {"images": images, "data_source": "shuffled"} for row, images in zip(rows, pictures, strict=True)]
    write_rows(folder / "shuffled.jsonl", shuffled)


if __name__ == "__main__":
    write_task(Path(sys.argv[1]))
