"""What passes between an episode and the process that runs its tools."""

import json
from dataclasses import dataclass, field
from typing import Any

from verl_lite.data.records import BadRow, check_nesting
from verl_lite.utils.pictures import Picture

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
        arguments = value.get("arguments", value.get("parameters"))
        if arguments is None or (isinstance(arguments, str) and not arguments.strip()):
            arguments = {}
        if not isinstance(arguments, dict):
            return cls(name, error="The arguments must be a valid JSON object.")
        try:
            check_nesting(arguments)
        except BadRow as error:
            return cls(name, error=f"The call cannot be made: {error}.")
        try:
            json.dumps([name, arguments], ensure_ascii=False, default=str, skipkeys=True).encode()
        except UnicodeEncodeError:  # No file or HTTP client could take it.
            return cls(UNKNOWN, error="The call cannot be made: an escape in it is half of a character.")
        return cls(name, arguments)


@dataclass(frozen=True)
class ToolResult:
    """`text` is None where it is more than any context could hold.

    `report` is the traceback of a tool that raised. `fields` is what verl's tools left in `extra_fields`.
    """

    text: str | None
    failed: bool = False
    was_cut: bool = False
    was_masked: bool = False
    reward: float | None = None
    report: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    pictures: tuple[Picture, ...] = ()

    @classmethod
    def error(cls, reason: str) -> "ToolResult":
        return cls(f"Error: {reason}", failed=True)


@dataclass(frozen=True)
class Observation:
    """`messages` is None where their text is more than any context could hold.

    The first observation may be a whole prompt, which `replaces_prompt`.
    """

    messages: list[Message] | None
    reward: float = 0.0
    done: bool = False
    was_masked: bool = False
    replaces_prompt: bool = False
    metrics: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class AgentTask:
    """What an agent can ask for, under these names."""

    base_url: str
    api_key: str
    model: str
    messages: list[Message]
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    columns: dict[str, Any]

    @property
    def prompt(self) -> list[Message]:
        return self.messages


@dataclass(frozen=True)
class AgentOutcome:
    """An agent returns a score with its extras, or a result. One that `was_cut_short` by a limit gave neither."""

    score: float | None
    extras: dict[str, Any]
    result: Any
    was_cut_short: bool = False


@dataclass(frozen=True)
class Discarded:
    """The answer of code that raised `DiscardEpisode`."""

    reason: str


@dataclass(frozen=True)
class Catalog:
    """What the user's files define. Tools and classes are known by name.

    `class_tools` are verl's. `owners` gives the class of each tool that is a method in the file of tools.
    `environments` has each class, and why it cannot be used if that is so. `environment_schemas` has its own tools.
    `agent_columns` are the rows' columns that the agent needs.
    """

    schemas: dict[str, Schema]
    class_tools: frozenset[str] = frozenset()
    owners: dict[str, str] = field(default_factory=dict)
    environments: dict[str, str | None] = field(default_factory=dict)
    environment_schemas: dict[str, dict[str, Schema]] = field(default_factory=dict)
    agent_columns: tuple[str, ...] = ()
    calls_per_second: dict[str, float] = field(default_factory=dict)

    @property
    def all_schemas(self) -> dict[str, Schema]:
        found = dict(self.schemas)
        for own in self.environment_schemas.values():
            found |= own
        return found
