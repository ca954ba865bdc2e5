"""The schema of tools and environments."""

from typing import Any, Literal

from verl_lite.config.fields import Count, Natural, Positive, Section, key

MULTI_TURN = "actor_rollout_ref.rollout.multi_turn"


class EnvironmentConfig(Section):
    path: str | None = key(None, "A Python file with environment classes.")
    name: str | None = key(None, "The class for rows whose `environment` column names none.")
    kwargs: dict[str, Any] = key({}, "Keyword arguments for the environment's constructor.")


class MultiTurnConfig(Section):
    enable: bool = key(
        False, "This key selects nothing: episodes have several turns when tools or an environment are set."
    )
    function_tool_path: str | None = key(None, "A Python file whose functions are marked with `@function_tool`.")
    tool_config_path: str | None = key(None, "verl's YAML file of `BaseTool` classes.")
    environment: EnvironmentConfig = EnvironmentConfig()
    format: str | None = key(
        None,
        "How the model writes calls: `hermes`, `qwen3_coder`, `llama3_json`, `glm`, `gpt-oss`, `tokenizer`, or a "
        "parser that you registered. Null takes the one that the chat template writes, or else `hermes`.",
    )
    tool_prompt: Literal["template", "system", "none"] = key(
        "template", "What shows the tools to the model: the chat template, a system message, or your own prompts."
    )
    max_assistant_turns: Natural | None = key(None, "The most turns of the model in an episode; null or 0 is any.")
    max_user_turns: Natural | None = key(None, "The most rounds of results or observations; null or 0 is any.")
    max_turn_length: Count | None = key(None, "The most tokens in one turn; null is all that the episode has left.")
    max_parallel_calls: Count = key(
        1, "The most calls that run in one turn. Each further one is answered with an error."
    )
    max_tool_response_length: Count = key(256, "A longer result of a tool is cut to this many characters.")
    tool_response_truncate_side: Literal["left", "middle", "right"] = key(
        "middle", "The part that is cut out of a tool's overlong result."
    )
    timeout_s: Positive = key(60, "The limit for one call of a tool, or of an environment's method.")
    on_error: Literal["fail", "skip"] = key("fail", "`skip` leaves out an episode whose code hung or crashed.")
    max_concurrency: Count = key(256, "The most calls of tools and environments at once, over all processes.")
    num_workers: Count = key(8, "The most processes that run tools and environments.")

    @property
    def has_tools(self) -> bool:
        return bool(self.function_tool_path or self.tool_config_path)

    @property
    def is_on(self) -> bool:
        return self.has_tools or bool(self.environment.path)
