"""The filters over a report's responses. They are radio buttons and style rules, because the page runs no script."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from verl_lite.report.charts import format_number
from verl_lite.report.runs import Run
from verl_lite.utils.jsonl import Row

MOST_SCORES = 5


class Filter(NamedTuple):
    """A response has one of the `options`. The page knows them by their numbers, so no text gets into a style rule."""

    title: str
    options: list[str]
    option_of: Callable[[Row], str]

    def number_of(self, sample: Row) -> int:
        return self.options.index(self.option_of(sample))


def filters_for(runs: list[Run]) -> list[Filter]:
    """Only those that tell some responses from others."""
    samples = [sample for run in runs for steps in run.samples.values() for step in steps for sample in step]
    ways: dict[str, Callable[[Row], str]] = {
        "Source": lambda sample: str(sample.get("source", "unknown")),
        "Score": _score_classes(samples),
        "Ending": lambda sample: str(sample.get("finish_reason", "unknown")),
    }
    filters = [Filter(title, sorted(set(map(option_of, samples))), option_of) for title, option_of in ways.items()]
    return [one for one in filters if len(one.options) > 1]


def _score_classes(samples: list[Row]) -> Callable[[Row], str]:
    """Each score by itself where there are few, and otherwise the two sides of the median."""
    scores = {sample["score"] for sample in samples if isinstance(sample.get("score"), int | float)}
    median = float(np.median(list(scores) or [0]))

    def class_of(sample: Row) -> str:
        score = sample.get("score")
        if not isinstance(score, int | float):
            return "none"
        if len(scores) <= MOST_SCORES:
            return format_number(score)
        return f"{'at least' if score >= median else 'below'} {format_number(median)}"

    return class_of
