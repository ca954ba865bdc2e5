"""The record of an episode's turns with tools, an environment or an agent."""

from dataclasses import dataclass, field
from typing import Any, Literal

from verl_lite.tools.calls import AgentOutcome, Message, ToolResult


@dataclass
class Interaction:
    """What went on in an episode of several turns. `messages` follow the prompt's.

    `reward` is the sum of the environment's rewards, and None where there is no environment. `ended_by` says why
    an episode ended as `length` with room to spare: its last turn reached `max_turn_length`, or a result or an
    observation was an `overflow` and was left out.
    """

    reward: float | None
    has_tools: bool
    messages: list[Message] = field(default_factory=list)
    turns: int = 0
    calls: int = 0
    failed_calls: int = 0
    cut_results: int = 0
    seconds: float = 0.0
    restarts: int = 0
    tool_rewards: list[float] = field(default_factory=list)
    turn_scores: list[float] = field(default_factory=list)  # The environment's reward at each step.
    tool_fields: dict[str, Any] = field(default_factory=dict)
    tool_metrics: list[tuple[str, float]] = field(default_factory=list)
    environment_metrics: list[tuple[str, float]] = field(default_factory=list)
    outcome: AgentOutcome | None = None  # What an outside agent returned.
    ended_by: Literal["max_turn_length", "overflow"] | None = None

    def add_result(self, tool: str, result: ToolResult) -> None:
        self.failed_calls += result.failed
        self.cut_results += result.was_cut
        self.tool_rewards.append(result.reward or 0.0)
        self.tool_fields |= result.fields
        self.tool_metrics += [(f"{tool}/{name}", value) for name, value in result.metrics.items()]

    @property
    def has_a_score(self) -> bool:
        """Whether an environment or an agent has scored the episode."""
        return self.reward is not None or (self.outcome is not None and self.outcome.score is not None)

    @property
    def num_turns(self) -> int:
        """As verl counts them: the prompt, the model's turns, and the rounds between them."""
        return 2 * self.turns
