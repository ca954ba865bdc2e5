"""Tools that are subclasses of verl's `BaseTool`. This runs in a supervised process."""

from dataclasses import dataclass, field
from importlib import import_module
from pathlib import Path
from typing import Any
from uuid import uuid4

from omegaconf import OmegaConf

from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.supervisor.calls import UnusableProgramError
from verl_lite.supervisor.imports import MODULE_PREFIX, import_source
from verl_lite.tools.calls import Message, Schema
from verl_lite.tools.functions import plain_schema

KEY = f"{MULTI_TURN}.tool_config_path"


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
    def __init__(self, tool: Any) -> None:
        self._tool, self.name = tool, tool.name

    def schema(self) -> Schema:
        return plain_schema(self._tool.tool_schema)

    async def __call__(self, arguments: dict[str, Any], episode: AgentData) -> tuple[Any, Any]:
        """As in verl, each call creates an instance and releases it. Returns the response and the reward."""
        from_row = episode.tools_kwargs.get(self.name) or {}
        instance, _ = await self._tool.create(create_kwargs=from_row.get("create_kwargs") or {})
        try:
            response, reward, _ = await self._tool.execute(instance, arguments, agent_data=episode)
        finally:
            await self._tool.release(instance)
        return response, reward


def class_tools(path: str) -> list[ClassTool]:
    if not Path(path).is_file():
        raise UnusableProgramError(f"there is no file {path}. Check {KEY}.")
    listing = OmegaConf.to_container(OmegaConf.load(path), resolve=True)
    entries = listing.get("tools") if isinstance(listing, dict) else None
    if not isinstance(entries, list) or not entries:
        raise UnusableProgramError(f"{path} needs a list named `tools`. For a Python file, use function_tool_path.")
    return [ClassTool(_build(entry, path)) for entry in entries]


def _build(entry: Any, path: str) -> Any:
    if not isinstance(entry, dict) or "." not in str(entry.get("class_name")):
        raise UnusableProgramError(f"each entry of {path} needs a class_name such as my_tools.Search.")
    settings, (module_name, _, name) = entry.get("config") or {}, entry["class_name"].rpartition(".")
    if (kind := settings.get("type", "native")) != "native":
        raise UnusableProgramError(f"{name} has the type {kind}, and only native tools are supported.")
    module = import_source(MODULE_PREFIX + module_name, f"class_name in {path}", beside=Path(path).parent)
    if not isinstance(getattr(module, name, None), type):
        raise UnusableProgramError(f"{module_name} has no class {name}. Check class_name in {path}.")
    if schema := entry.get("tool_schema"):
        schema = import_module("verl.tools.schemas").OpenAIFunctionToolSchema.model_validate(schema)
    return getattr(module, name)(config=settings, tool_schema=schema)
