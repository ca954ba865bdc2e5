"""What the pre-flight has settled, and the rest of a run reads."""

from dataclasses import dataclass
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
class Inputs:
    """What a run reads: its tokenizer and prompts, loaded, and its models and reward, described."""

    tokenizer: Any
    stop_tokens: tuple[int, ...]
    train: PromptSet
    val: PromptSet
    actor: ModelFacts
    critic: ModelFacts | None
    reward_model: RewardModelFacts | None
    runs_reward_function: bool
    scorer: str
    agent: AgentSetup | None
    reference: ModelFacts | None
    teachers: dict[str, ModelFacts]
    reward_functions: tuple[Function, ...]
    has_pictures: bool
    # A user's function gets the whole response, and the built-in scorers only what follows its reasoning.
    replies: Replies | None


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
