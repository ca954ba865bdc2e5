"""Generated tasks from reasoning-gym as rows, and its own scorer as the reward."""

import json
from pathlib import Path

import reasoning_gym

SIZES = {"train": 512, "test": 64}
SEEDS = {"train": 0, "test": 1_000_000}  # An item's seed is this plus its index, so the splits do not overlap.


class Tasks(list):
    """Each of `data_files` is a task's name and a split, as in `chain_sum:train`."""

    def __init__(self, data_files: list[str]) -> None:
        for source in data_files:
            task, split = Path(source).name.split(":")  # It arrives as a whole path.
            for entry in reasoning_gym.create_dataset(task, size=SIZES[split], seed=SEEDS[split]):
                truth = {"ground_truth": json.dumps(entry)}  # A task's scorer may read more than the answer.
                self.append({"data_source": task, "prompt": entry["question"], "reward_model": truth})


def compute_score(data_source: str, solution_str: str, ground_truth: str) -> float:
    score_answer = reasoning_gym.get_score_answer_fn(data_source)
    return score_answer(solution_str.strip(), json.loads(ground_truth))
