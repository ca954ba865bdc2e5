"""What passes between an episode and the process that runs its tools."""

from dataclasses import dataclass, field
from typing import Any

from verl_lite.data.records import BadRow, check_nesting

Message = dict[str, Any]
Schema = dict[str, Any]  # A tool in OpenAI's form: {"type": "function", "function": {"name": ...}}.
UNKNOWN = "unknown"


@dataclass(frozen=True)
class ToolCall:
    """A call that cannot be made has an `error`, which the model gets as its result."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None

    @classmethod
    def read(cls, value: Any) -> "ToolCall":
        """From what a parser found: {"name": ..., "arguments": {...}}, alone or under "function"."""
        if isinstance(value, dict) and isinstance(value.get("function"), dict):
            value = value["function"]
        if not isinstance(value, dict) or not isinstance(name := value.get("name"), str):
            return cls(UNKNOWN, error="The call could not be read. It needs a name and arguments, in valid syntax.")
        if not isinstance(arguments := value.get("arguments", value.get("parameters", {})), dict):
            return cls(name, error="The arguments must be a valid JSON object.")
        try:
            check_nesting(arguments)
        except BadRow as error:
            return cls(name, error=f"The call cannot be made: {error}.")
        return cls(name, arguments)


@dataclass(frozen=True)
class ToolResult:
    """`report` is the traceback of a tool that raised. `fields` is what verl's tools left in `extra_fields`."""

    text: str
    failed: bool = False
    was_cut: bool = False
    reward: float | None = None
    report: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def error(cls, reason: str, report: str | None = None) -> "ToolResult":
        return cls(f"Error: {reason}", failed=True, report=report)


@dataclass(frozen=True)
class Observation:
    """`messages` is None where their text is more than any context could hold."""

    messages: list[Message] | None
    reward: float = 0.0
    done: bool = False


@dataclass(frozen=True)
class Catalog:
    """What the user's files define. `class_tools` keep state for an episode, so its calls stay in one process.

    `environments` has each class's name, and why it cannot be used if that is so.
    """

    schemas: dict[str, Schema]
    class_tools: frozenset[str]
    environments: dict[str, str | None]
