"""The schema of tools, environments and agents."""

from typing import Any, Literal

from verl_lite.config.fields import Count, Fraction, Natural, Positive, Section, key
from verl_lite.registry import BUILT_IN_PARSERS

MULTI_TURN = "actor_rollout_ref.rollout.multi_turn"
VERIFIERS_PREFIX = "verifiers://"
MOST_AGENT_TURNS = 500  # An agent that drops its history never fills the context, so nothing else would end it.


class EnvironmentConfig(Section):
    path: str | None = key(None, "A Python file with environment classes.")
    name: str | None = key(None, "The class for rows whose `environment` column names none.")
    kwargs: dict[str, Any] = key({}, "Keyword arguments for the environment's constructor.")


class AgentConfig(Section):
    path: str | None = key(None, "A Python file with your own agent, a function that talks to the endpoint.")
    name: str = key("agent", "The agent's function in `agent.path`.")
    command: str | list[str] | None = key(None, "A program to run as the agent, once for each episode.")
    verifiers: str | None = key(None, "The name of an installed `verifiers` environment, to run as the agent.")
    kwargs: dict[str, Any] = key({}, "Keyword arguments for the agent's function, or for the `verifiers` environment.")
    model: str = key("policy", "The name under which the endpoint lists the model. A request may give any name.")

    @property
    def is_on(self) -> bool:
        return bool(self.path or self.command or self.verifiers)

    @property
    def description(self) -> str:
        if self.path:
            return f"{self.name} in {self.path}"
        if self.verifiers:
            return f"the verifiers environment {self.verifiers}"
        return f"the command {self.command if isinstance(self.command, str) else ' '.join(self.command or ())}"


class MultiTurnConfig(Section):
    enable: bool = key(
        False, "This key selects nothing: episodes have several turns when tools, an environment or an agent are set."
    )
    function_tool_path: str | None = key(None, "A Python file whose functions are marked with `@function_tool`.")
    tool_config_path: str | None = key(None, "verl's YAML file of `BaseTool` classes.")
    mcp_config_path: str | None = key(None, "A JSON file with `mcpServers`, whose tools the model may call.")
    environment: EnvironmentConfig = EnvironmentConfig()
    agent: AgentConfig = AgentConfig()
    format: str | None = key(
        None,
        "How the model writes calls: `hermes`, `qwen3_coder`, `llama3_json`, `glm`, `gpt-oss`, `granite`, `mistral`, "
        "`olmo3`, `lfm2`, `gemma4`, `tokenizer`, or a parser that you registered. Null takes the chat template's, or "
        "`hermes` where the template does not show the tools.",
    )
    tool_prompt: Literal["template", "system", "none"] = key(
        "template", "What shows the tools to the model: the chat template, a system message, or your own prompts."
    )
    max_assistant_turns: Natural | None = key(
        None, f"The most turns of the model in an episode; null or 0 is any, or {MOST_AGENT_TURNS} with an agent."
    )
    max_user_turns: Natural | None = key(None, "The most rounds of results or observations; null or 0 is any.")
    max_turn_length: Count | None = key(None, "The most tokens in one turn; null is all that the episode has left.")
    max_parallel_calls: Count = key(
        1, "The most calls that run in one turn. Each further one is answered with an error."
    )
    max_tool_response_length: Count | None = key(
        None, "A longer result of a tool is cut to this many characters; null keeps results whole."
    )
    tool_response_truncate_side: Literal["left", "middle", "right"] = key(
        "middle", "The part that is cut out of a tool's overlong result."
    )
    timeout_s: Positive = key(
        60, "The limit for one call of a tool or of an environment's method, and for an agent's work between turns."
    )
    on_error: Literal["fail", "skip"] = key("fail", "`skip` leaves out an episode whose code hung or crashed.")
    max_tool_failure_ratio: Fraction = key(
        0.9, "The run stops when more than this share of one tool's calls fail in a step; 1 never stops it."
    )
    max_open_environments: Count = key(
        512, "The most episodes at once that have an environment, a stateful tool or an agent. Further ones wait."
    )
    max_concurrency: Count = key(256, "The most calls of tools and environments at once, on one node.")
    num_workers: Count = key(8, "The most processes on one node that run tools, environments and agents.")
    nodes: Literal["driver", "all"] = key(
        "driver", "Where tools, environments and agents run: on the driver's node, or on all of the Ray cluster's."
    )

    @property
    def has_tools(self) -> bool:
        return bool(self.function_tool_path or self.tool_config_path or self.mcp_config_path)

    @property
    def has_own_parser(self) -> bool:
        return self.format not in (None, *BUILT_IN_PARSERS)

    @property
    def is_on(self) -> bool:
        return self.has_tools or bool(self.environment.path) or self.agent.is_on
