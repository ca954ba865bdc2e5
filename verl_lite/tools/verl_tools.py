"""Tools that are subclasses of verl's `BaseTool`. This runs in a supervised process."""

import reprlib
from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from uuid import uuid4

from pydantic import ValidationError

from verl_lite.supervisor.calls import UnusableProgramError
from verl_lite.supervisor.imports import MODULE_PREFIX, import_source
from verl_lite.tools.calls import Message, Schema
from verl_lite.tools.functions import describe_problems, plain_schema
from verl_lite.tools.returns import BadReturnError, Returned


@dataclass(frozen=True)
class ToolEntry:
    """One tool of the YAML file at `path`."""

    class_name: str
    config: dict[str, Any]
    schema: Schema | None
    path: str


@dataclass
class AgentData:
    """What `execute` is told of its episode, under verl's names."""

    messages: list[Message] = field(default_factory=list)
    tools_kwargs: dict[str, Any] = field(default_factory=dict)
    assistant_turns: int = 0
    user_turns: int = 0
    tool_rewards: list[float] = field(default_factory=list)
    turn_scores: list[float] = field(default_factory=list)
    request_id: str = field(default_factory=lambda: uuid4().hex)
    extra_fields: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)


class ClassTool:
    def __init__(self, entry: ToolEntry) -> None:
        self._tool = _build(entry)
        self.name = self._tool.name

    def schema(self) -> Schema:
        return plain_schema(self._tool.tool_schema)

    async def __call__(self, arguments: dict[str, Any], episode: AgentData) -> Returned:
        """As in verl, each call creates an instance and releases it."""
        from_row = episode.tools_kwargs.get(self.name) or {}
        instance, _ = await self._tool.create(create_kwargs=from_row.get("create_kwargs") or {})
        try:
            result = await self._tool.execute(instance, arguments, agent_data=episode)
        finally:
            await self._tool.release(instance)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise BadReturnError(f"execute must return (response, reward, metrics), not {reprlib.repr(result)}")
        return Returned(*result)


def _build(entry: ToolEntry) -> Any:
    module_name, _, name = entry.class_name.rpartition(".")
    module = import_source(MODULE_PREFIX + module_name, f"class_name in {entry.path}", beside=Path(entry.path).parent)
    if not isinstance(getattr(module, name, None), type):
        raise UnusableProgramError(f"{module_name} has no class {name}. Check class_name in {entry.path}.")
    schema = None
    if entry.schema:
        try:
            schema = import_module("verl.tools.schemas").OpenAIFunctionToolSchema.model_validate(entry.schema)
        except ValidationError as error:
            raise UnusableProgramError(f"the tool_schema of {name} is not valid. {describe_problems(error)}.") from None
    return getattr(module, name)(config=entry.config, tool_schema=schema)
