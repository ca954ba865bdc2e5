"""Sends a step's metrics and responses to every place that keeps or shows them."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import numpy as np

from verl_lite.config.schema import Config
from verl_lite.data.messages import pictures_in, without_pictures
from verl_lite.episodes.episode import Episode, Group
from verl_lite.errors import StoppedError
from verl_lite.reward.results import plain
from verl_lite.run import names
from verl_lite.run.files import json_safe
from verl_lite.run.run_folder import RunFolder
from verl_lite.tracking.console import Console
from verl_lite.tracking.loggers import Loggers

SAMPLES_KEPT = {"train": 2, "val": 4}
# A whole group is many times the size of a sample, so a run keeps only about this many, however long it is.
WHOLE_GROUPS_KEPT = 50
THUMBNAILS_KEPT = 4  # For a prompt, or for a turn.


class Recorder:
    def __init__(self, config: Config, tokenizer: Any, total_steps: int, folder: RunFolder) -> None:
        self._config = config
        self._trainer = config.trainer
        self._tokenizer = tokenizer
        self._total_steps = total_steps
        self._folder = folder
        self.console = Console(total_steps, "console" in self._trainer.logger)
        self._last_whole_group: dict[str, int] = {}  # The step at which each split last kept one.
        self._loggers: Loggers | None = None
        self.last_metrics: dict[str, float] = {}

    def loggers(self) -> Loggers:
        """The first call starts them. That call must come after the run knows whether it continues an earlier one."""
        if self._loggers is None:
            self._folder.claim_for_loggers()
            self._loggers = Loggers(self._config, self._folder.path)
        return self._loggers

    def metrics(self, step: int, metrics: dict[str, float], merge: bool = False) -> None:
        earlier = self.last_metrics if merge and self.last_metrics.get("step") == step else {}
        self.last_metrics = {"step": step} | earlier | metrics
        if merge:
            self._folder.merge_metrics(step, metrics)
        else:
            self._folder.append(names.METRICS, [self.last_metrics])
        self.loggers().log(step, metrics)
        self.console.show_step(step, metrics)

    def episodes(self, step: int, groups: list[Group], split: str) -> None:
        """`split` is `train` or `val`."""
        filled = [group.episodes for group in groups if group.episodes]
        shown = self._keep_samples(step, filled, split)
        if split == "val":
            questions = [episode.prompt.messages[-1]["content"] for episode in shown]
            self.console.remember_answers(questions, [self._sample(episode) for episode in shown])
            wanted = self._trainer.log_val_generations
            if wanted:
                self.loggers().log_generations(step, [self._sample(episodes[0]) for episodes in filled[:wanted]])
        folder = self._trainer.validation_data_dir if split == "val" else self._trainer.rollout_data_dir
        if folder:
            self._folder.dump(Path(folder), step, self._dump_lines(step, groups))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.console.close()
        stopped = isinstance(error, StoppedError | KeyboardInterrupt)
        if self._loggers:
            self._loggers.close("stopped" if stopped else "failed" if error else "finished")

    def _keep_samples(self, step: int, groups: list[list[Episode]], split: str) -> list[Episode]:
        """Writes the first episode of a few groups of each source to samples.jsonl, and returns those episodes."""
        keeps_a_group = self._is_due_for_a_group(step, split)
        if keeps_a_group and split == "train":  # Validation shows the same prompts each time, so its order stays.
            groups = sorted(groups, key=lambda episodes: not _scores_differ(episodes))
        groups = _first_of_each_source(groups, SAMPLES_KEPT[split])
        samples = []
        for first, *_ in groups:
            facts = {"source": first.prompt.source or first.prompt.data_source, "finish_reason": first.finish_reason}
            samples.append(self._sample(first) | facts | _thumbnails(first.prompt.messages) | _response(first))
        if keeps_a_group and groups:
            place = next((place for place, episodes in enumerate(groups) if _scores_differ(episodes)), 0)
            if len(groups[place]) > 1:
                samples[place]["group"] = [json_safe(_response(episode)) for episode in groups[place]]
            self._last_whole_group[split] = step
        self._folder.append(names.SAMPLES, ({"step": step, "split": split} | sample for sample in samples))
        return [episodes[0] for episodes in groups]

    def _sample(self, episode: Episode) -> dict[str, Any]:
        return {"input": self._decode(episode.prompt.ids), "output": episode.text, "score": episode.score.value}

    def _decode(self, tokens: np.ndarray) -> str:
        return str(self._tokenizer.decode(tokens.tolist(), skip_special_tokens=True))

    def _is_due_for_a_group(self, step: int, split: str) -> bool:
        """The gaps double from the first step on, so that a long run also has groups to show early."""
        last = self._last_whole_group.get(split)
        if last is None or step <= last or step >= self._total_steps:
            return True
        return step - last >= min(last, self._total_steps / WHOLE_GROUPS_KEPT)

    def _dump_lines(self, step: int, groups: list[Group]) -> Iterator[dict[str, Any]]:
        """A line for each sequence."""
        for number, group in enumerate(groups):
            uid = f"{step}-{number}"
            for sample_index, episode in enumerate(group.episodes):
                for sequence in episode.sequences:
                    line = {
                        "uid": uid,
                        "step": step,
                        "input": self._decode(sequence.context.tokens),
                        "output": episode.text if sequence.text is None else sequence.text,
                        "score": episode.score.value,
                        "prompt_ids": sequence.context.tokens.tolist(),
                        "response_ids": sequence.tokens.tolist(),
                    }
                    details = {
                        "episode": f"{uid}-{sample_index}",
                        "response_mask": sequence.loss_mask.astype(int).tolist(),
                        "messages": plain(without_pictures(sequence.messages or episode.messages)),
                        "finish_reason": episode.finish_reason,
                        "source": episode.prompt.source or episode.prompt.data_source,
                        "row": episode.prompt.origin,
                        "gts": plain(episode.prompt.ground_truth),
                    }
                    extras = {name: value for name, value in episode.score.extras.items() if name not in line}
                    yield line | details | extras


def _first_of_each_source(groups: list[list[Episode]], count: int) -> list[list[Episode]]:
    kept = Counter[str]()
    chosen = []
    for episodes in groups:
        source = episodes[0].prompt.source
        kept[source] += 1
        if kept[source] <= count:
            chosen.append(episodes)
    return chosen


def _response(episode: Episode) -> dict[str, Any]:
    response: dict[str, Any] = {"output": episode.text, "score": episode.score.value}
    if episode.mean_advantage is not None:
        response["advantage"] = episode.mean_advantage
    if episode.interaction:
        turns = _turns(episode) or episode.interaction.messages
        response["turns"] = [
            text | _thumbnails([turn]) for turn, text in zip(turns, without_pictures(turns), strict=True)
        ]
    return response


def _thumbnails(messages: list[dict[str, Any]]) -> dict[str, list[str]]:
    pictures = pictures_in(messages)[:THUMBNAILS_KEPT]
    return {"thumbnails": [picture.thumbnail_url() for picture in pictures]} if pictures else {}


def _turns(episode: Episode) -> list[dict[str, Any]]:
    """An agent's sequences one after the other, each under a heading, with what it sent beyond the row's prompt."""
    prompt = episode.prompt.messages
    turns: list[dict[str, Any]] = []
    for number, sequence in enumerate(episode.sequences, 1):
        messages = sequence.messages or []
        if len(episode.sequences) > 1:
            turns.append({"role": "sequence", "name": f"{number} of {len(episode.sequences)}", "content": ""})
        turns += messages[len(prompt) :] if messages[: len(prompt)] == prompt else messages
    return turns


def _scores_differ(episodes: list[Episode]) -> bool:
    """A group with equal scores says little about what the step learned."""
    return len({episode.score.value for episode in episodes}) > 1
