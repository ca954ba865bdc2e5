"""The schema of a mix: `data.sources`. A source takes from the run whatever it does not set."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

from pydantic import field_serializer, field_validator

from verl_lite.config.fields import Count, Files, Natural, Section, key
from verl_lite.config.multi_turn import MULTI_TURN, VERIFIERS_PREFIX, MultiTurnConfig
from verl_lite.config.rewards import RewardConfig

GENERATOR_PREFIX = "generator://"
# These keys of a source stand for those of the same name under `data`.
DATA_KEYS = (
    *("prompt_key", "answer_key", "train_max_samples", "val_max_samples"),
    *("max_prompt_length", "max_response_length"),
)
SECTIONS = {"map_function": "data.map_function", "reward": "reward", "multi_turn": MULTI_TURN}
REWARD_KEYS_OF_THE_RUN = {"on_error", "keep_special_tokens", "reward_kwargs", "reward_model"}


class MapFunctionConfig(Section):
    path: str | None = key(None, "A Python file whose function changes or drops each row before it is read.")
    name: str = key("map_row", "The function in `path`.")
    kwargs: dict[str, Any] = key({}, "Keyword arguments for the map function.")


class GeneratorConfig(Section):
    path: str | None = None
    name: str = "generate"
    kwargs: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies it)
    train_rows: Count = 10_000
    val_rows: Natural = 0


class SourceConfig(Section):
    """`weight` is a number, or pairs of a step and a weight with straight lines between them."""

    weight: float | list[tuple[int, float]] = 1.0
    train_files: Files | None = None
    val_files: Files | None = None
    generator: GeneratorConfig = GeneratorConfig()
    prompt_key: str | None = None
    answer_key: str | None = None
    train_max_samples: int | None = None
    val_max_samples: int | None = None
    max_prompt_length: Count | None = None
    max_response_length: Count | None = None
    map_function: MapFunctionConfig = MapFunctionConfig()
    reward: RewardConfig = RewardConfig()
    multi_turn: MultiTurnConfig = MultiTurnConfig()

    @field_serializer(*SECTIONS)
    def _only_what_is_set(self, section: Section) -> dict[str, Any]:
        """Written out in config.yaml, a default would hide the run's value."""
        return section.model_dump(exclude_unset=True)

    @field_validator("weight")
    @classmethod
    def _is_a_schedule(cls, weight: float | list[tuple[int, float]]) -> float | list[tuple[int, float]]:
        points = weight if isinstance(weight, list) else [(1, weight)]
        if any(value < 0 for _, value in points):
            raise ValueError("a weight cannot be negative")
        if not points or any(one[0] >= other[0] for one, other in pairwise(points)):
            raise ValueError("a schedule is [[step, weight], ...], with its steps in rising order")
        return weight

    @field_validator("reward")
    @classmethod
    def _leaves_the_runs_keys(cls, reward: RewardConfig) -> RewardConfig:
        for name in reward.model_fields_set & REWARD_KEYS_OF_THE_RUN:
            raise ValueError(f"{name} holds for all sources, so set it as reward.{name}")
        return reward

    @property
    def schedule(self) -> list[tuple[int, float]]:
        return self.weight if isinstance(self.weight, list) else [(1, self.weight)]

    def weight_at(self, step: int) -> float:
        for (start, first), (end, last) in pairwise(self.schedule):
            if start <= step < end:
                return first + (last - first) * (step - start) / (end - start)
        return self.schedule[0 if step < self.schedule[0][0] else -1][1]

    def overrides(self) -> dict[str, Any]:
        """The run's keys that this source replaces."""
        train_files = self.train_files
        val_files = self.val_files
        if self.generator.path:
            train_files = train_files or [f"{GENERATOR_PREFIX}train"]
            val_files = val_files or [f"{GENERATOR_PREFIX}val"] * bool(self.generator.val_rows)
        elif self.multi_turn.agent.verifiers and train_files is None:
            train_files = [f"{VERIFIERS_PREFIX}train"]
            val_files = [f"{VERIFIERS_PREFIX}eval"] if val_files is None else val_files
        values: dict[str, Any] = {"data.train_files": train_files or [], "data.val_files": val_files}
        values |= {f"data.{name}": getattr(self, name) for name in DATA_KEYS if getattr(self, name) is not None}
        for name, of_the_run in SECTIONS.items():
            values |= dict(_set_keys(of_the_run, getattr(self, name)))
        return values


def _set_keys(prefix: str, section: Section) -> Iterator[tuple[str, Any]]:
    """A section that names code of its own is taken whole, since the run's name and arguments are for other code."""
    if section.model_fields_set & {"path", "command", "verifiers"}:
        yield prefix, section.model_dump(exclude_unset=True)
        return
    for name in section.model_fields_set:
        value = getattr(section, name)
        yield from _set_keys(f"{prefix}.{name}", value) if isinstance(value, Section) else [(f"{prefix}.{name}", value)]
