"""What the pre-flight has settled, and the rest of a run reads."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from verl_lite.config.plan import Plan, make_plan, total_steps
from verl_lite.config.schema import Config
from verl_lite.data.prompts import PromptSet
from verl_lite.models.facts import ModelFacts, RewardModelFacts
from verl_lite.reward.function import Function
from verl_lite.reward.reasoning import Replies
from verl_lite.tools.setup import AgentSetup


@dataclass(frozen=True)
class Source:
    """How the episodes of some rows run and are scored. Its lengths, reward and `multi_turn` are in its `config`."""

    config: Config
    stop_tokens: tuple[int, ...]
    agent: AgentSetup | None
    runs_reward_function: bool
    scorer: str
    # A user's function gets the whole response, and the built-in scorers only what follows its reasoning.
    replies: Replies | None


@dataclass(frozen=True)
class JudgeSetup:
    """`chat` turns requests into the judge's tokens, and its tokens into replies."""

    model: ModelFacts
    chat: AgentSetup
    context: int


@dataclass(frozen=True)
class Inputs:
    """What a run reads: its tokenizer and prompts, loaded, and its models and reward, described.

    A prompt's `source` is a key of `sources`. A run with no mix has one source, with no name.
    """

    tokenizer: Any
    train: PromptSet
    val: PromptSet
    sources: dict[str, Source]
    actor: ModelFacts
    has_pictures: bool
    critic: ModelFacts | None = None
    reward_model: RewardModelFacts | None = None
    judge: JudgeSetup | None = None
    reference: ModelFacts | None = None
    teachers: dict[str, ModelFacts] = field(default_factory=dict)
    reward_functions: tuple[Function, ...] = ()
    taught_stop_tokens: tuple[int, ...] = ()  # Fine-tuning teaches the model to end its turn on one of these.

    @property
    def has_agent(self) -> bool:
        return any(source.agent for source in self.sources.values())

    @property
    def scorer(self) -> str:
        return "; ".join(f"{name}: {one.scorer}" if name else one.scorer for name, one in self.sources.items())


@dataclass(frozen=True)
class RunContext:
    """`config` has no `auto` and no relative path left. `chosen` holds its values that come from the GPU's memory."""

    config: Config
    inputs: Inputs
    chosen: dict[str, Any]

    @cached_property
    def plan(self) -> Plan:
        return make_plan(self.config)

    @property
    def total_steps(self) -> int:
        return total_steps(self.config, len(self.inputs.train))

    @property
    def save_freq(self) -> int:
        return self._steps_an_epoch if self.config.sft.save_each_epoch else self.config.trainer.save_freq

    @property
    def test_freq(self) -> int:
        """As in verl, supervised fine-tuning always validates its last step."""
        given = self._steps_an_epoch if self.config.sft.test_each_epoch else self.config.trainer.test_freq
        return self.total_steps if self.config.sft.enable and given <= 0 else given

    @property
    def _steps_an_epoch(self) -> int:
        return len(self.inputs.train) // self.config.data.train_batch_size
