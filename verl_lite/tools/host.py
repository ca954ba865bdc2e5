"""The program of a process that runs tools and environments. A payload is a method's name and its arguments."""

import json
from collections import defaultdict
from copy import deepcopy
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from verl_lite import registry
from verl_lite.config.multi_turn import MULTI_TURN, MultiTurnConfig
from verl_lite.reward.results import plain, plain_text
from verl_lite.supervisor.calls import Handler, UnusableProgramError
from verl_lite.supervisor.imports import absolute_source, import_source
from verl_lite.supervisor.worker import describe_error
from verl_lite.tools.calls import Catalog, Observation, ToolCall, ToolResult
from verl_lite.tools.environments import Environment, environment_classes, signature_problem
from verl_lite.tools.functions import BadArgumentsError, FunctionTool, function_tools
from verl_lite.tools.verl_tools import AgentData, ClassTool, class_tools

LONGEST_ERROR = 500


@dataclass(frozen=True)
class ToolProgram:
    """`parser` names one that the user registered. With `describes`, the facts are a `Catalog`."""

    settings: MultiTurnConfig
    longest_observation: int
    parser: str | None = None
    external_lib: str | None = None
    describes: bool = False

    def load(self) -> tuple[Handler, Catalog | None]:
        host = Host(self)
        return lambda payload: getattr(host, payload[0])(*payload[1:]), host.catalog() if self.describes else None


class Host:
    """Episodes are known by number."""

    def __init__(self, program: ToolProgram) -> None:
        self._program, self._settings = program, (settings := program.settings)
        self._tools: dict[str, FunctionTool | ClassTool] = {}
        self._classes: dict[str, type] = {}
        self._environments: dict[int, Environment] = {}
        self._agent_data: defaultdict[int, AgentData] = defaultdict(AgentData)
        if source := settings.function_tool_path:
            self._add(function_tools(import_source(absolute_source(source), f"{MULTI_TURN}.function_tool_path")))
        if source := settings.tool_config_path:
            self._add(class_tools(absolute_source(source)))
        if source := settings.environment.path:
            self._classes = environment_classes(
                import_source(absolute_source(source), f"{MULTI_TURN}.environment.path")
            )
        if program.parser and program.parser not in registry.tool_parsers and program.external_lib:
            import_module(program.external_lib)

    def catalog(self) -> Catalog:
        environment, parser = self._settings.environment, self._program.parser
        if parser and parser not in registry.tool_parsers:
            raise UnusableProgramError(
                f"{MULTI_TURN}.format={parser} is none of {', '.join(registry.BUILT_IN_PARSERS)}. To add your own, "
                "use @verl_lite.register_tool_parser in the file of your tools, or in model.external_lib."
            )
        if environment.path and not (environment.name in self._classes if environment.name else self._classes):
            raise UnusableProgramError(
                f"{environment.path} has no class {environment.name + ' ' if environment.name else ''}with a step "
                f"method. It has: {', '.join(self._classes) or 'none'}. Check {MULTI_TURN}.environment.name."
            )
        schemas = {name: plain(tool.schema()) for name, tool in self._tools.items()}
        stateful = frozenset(name for name, tool in self._tools.items() if isinstance(tool, ClassTool))
        problems = {name: signature_problem(kind, environment.kwargs) for name, kind in self._classes.items()}
        return Catalog(schemas, stateful, problems)

    def parse(self, text: str) -> list[ToolCall]:
        found = registry.tool_parsers[str(self._program.parser)](text)
        if not isinstance(found, list | tuple | None):
            raise TypeError(f"A parser must return a list of calls, not a {type(found).__name__}")
        return [ToolCall.read(plain(call)) for call in found or ()]

    async def call(self, episode: int, call: ToolCall, state: dict[str, Any]) -> ToolResult:
        """`state` is for verl's `agent_data`. An exception is the model's to read, and anything worse is raised."""
        tool, fields = self._tools[call.name], {}
        try:
            if isinstance(tool, ClassTool):
                vars(data := self._agent_data[episode]).update(state)
                response, reward = await tool(call.arguments, data)
                fields = plain(data.extra_fields)
            else:
                response, reward = await tool(call.arguments)
            text, reward = _text_of(response), float(reward or 0)
        except BadArgumentsError as error:
            return ToolResult.error(plain_text(error)[:LONGEST_ERROR])
        except Exception as error:
            reason = f"{call.name} raised {type(error).__name__}: {plain_text(error)}"
            return ToolResult.error(reason[:LONGEST_ERROR], report=describe_error(error))
        shown = _shortened(text, self._settings.max_tool_response_length, self._settings.tool_response_truncate_side)
        return ToolResult(plain_text(shown), was_cut=shown is not text, reward=reward, fields=fields)

    async def reset(self, episode: int, name: str, row: dict[str, Any]) -> Observation:
        environment = self._environments[episode] = Environment(self._program.longest_observation)
        return await environment.reset(self._classes[name], deepcopy(self._settings.environment.kwargs), row)

    async def step(self, episode: int, reply: str) -> Observation:
        return await self._environments[episode].step(reply)

    async def close(self, episode: int) -> None:
        self._agent_data.pop(episode, None)
        if environment := self._environments.pop(episode, None):
            await environment.close()

    def _add(self, tools: list[FunctionTool] | list[ClassTool]) -> None:
        for tool in tools:
            if self._tools.setdefault(tool.name, tool) is not tool:
                raise UnusableProgramError(f"two tools are named {tool.name}. Rename one.")


def _text_of(response: Any) -> str:
    if hasattr(response, "text") and hasattr(response, "image"):  # This is verl's ToolResponse.
        if response.image or response.video:
            raise TypeError("The tool returned an image or a video, but only text is supported")
        return response.text or ""
    if isinstance(response, dict | list | tuple):
        return json.dumps(plain(response), ensure_ascii=False)
    return str(response)


def _shortened(text: str, limit: int, side: str) -> str:
    if len(text) <= limit:
        return text
    head = {"left": 0, "middle": limit // 2, "right": limit}[side]
    tail = limit // 2 if side == "middle" else limit - head
    return f"{text[:head]}{'...' * (side != 'left')}(truncated){'...' * (side != 'right')}{text[len(text) - tail :]}"
