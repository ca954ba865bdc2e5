"""Generated tasks from reasoning-gym as rows, and its own scorer as the reward."""

from functools import cache
from pathlib import Path

import reasoning_gym

SIZES = {"train": 512, "test": 64}
SEEDS = {"train": 0, "test": 1_000_000}  # An item's seed is this plus its index, so the splits do not overlap.


class Tasks(list):
    """Each of `data_files` is a task's name and a split, as in `chain_sum:train`."""

    def __init__(self, data_files: list[str]) -> None:
        for source in data_files:
            task, split = Path(source).name.split(":")  # It arrives as a whole path.
            for index, entry in enumerate(generated(task, split)):
                truth = {"ground_truth": f"{split}:{index}"}
                self.append({"data_source": task, "prompt": entry["question"], "reward_model": truth})


def compute_score(data_source: str, solution_str: str, ground_truth: str) -> float:
    """A task's scorer reads its whole entry, with tuples that no file would keep, so the entry is made again."""
    split, index = ground_truth.split(":")
    tasks = generated(data_source, split)
    return tasks.score_answer(solution_str.strip(), tasks[int(index)])


@cache
def generated(task: str, split: str) -> reasoning_gym.dataset.ProceduralDataset:
    return reasoning_gym.create_dataset(task, size=SIZES[split], seed=SEEDS[split])
