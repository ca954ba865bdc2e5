"""The program of a process for tools, environments and agents. A payload is a method's name and its arguments."""

from collections import defaultdict
from collections.abc import Awaitable, Sequence
from contextlib import AsyncExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from verl_lite import registry
from verl_lite.config.multi_turn import MULTI_TURN, MultiTurnConfig
from verl_lite.config.secrets import masked_error, remember_variables
from verl_lite.reward.results import plain, plain_text
from verl_lite.supervisor.calls import Handler, UnusableProgramError
from verl_lite.supervisor.imports import absolute_source, import_source
from verl_lite.supervisor.worker import describe_error
from verl_lite.tools.agents import CommandAgent, FunctionAgent, UsersAgent, outcome_of, point_clients_at
from verl_lite.tools.calls import AgentOutcome, AgentTask, Catalog, Discarded, Observation, Schema, ToolCall, ToolResult
from verl_lite.tools.discard import DiscardEpisode
from verl_lite.tools.environments import Environment, Instance, environment_classes, signature_problem
from verl_lite.tools.functions import BadArgumentsError, FunctionTool, MethodTool, function_tools, method_tools
from verl_lite.tools.mcp_config import McpEntry
from verl_lite.tools.mcp_tools import McpTool, mcp_tools
from verl_lite.tools.parsers import ParsedTurn, Parser
from verl_lite.tools.returns import BadReturnError, metrics_of, picture_of, reward_of, split_off_pictures, text_of
from verl_lite.tools.schemas import SchemaError, check_schema, with_references_inlined
from verl_lite.tools.verifiers_agent import VerifiersAgent
from verl_lite.tools.verl_tools import AgentData, ClassTool, ToolEntry
from verl_lite.utils import redaction

Tool = FunctionTool | ClassTool | McpTool
NO_ENDPOINT_YET = "http://127.0.0.1:0/v1"


@dataclass(frozen=True)
class ToolProgram:
    """With `describes`, the facts are a `Catalog`. `masks` are the run's secrets, and `env_vars` its variables.

    `longest_text` is the number of characters past which no context could hold a text. `max_pixels` is None in
    a run that takes no pictures.
    """

    settings: MultiTurnConfig
    longest_text: int
    entries: tuple[ToolEntry | McpEntry, ...] = field(default=(), repr=False)
    external_lib: str | None = None
    max_pixels: int | None = None
    describes: bool = False
    base_url: str | None = None
    masks: dict[str, str] = field(default_factory=dict, repr=False)
    env_vars: dict[str, str] = field(default_factory=dict, repr=False)

    def load(self) -> tuple[Handler, Catalog | None]:
        redaction.adopt(self.masks)
        host = Host(self)
        remember_variables({})  # The user's files may have loaded more, as from a .env file.
        return lambda payload: getattr(host, payload[0])(*payload[1:]), host.catalog() if self.describes else None


class Host:
    """Episodes are known by number. Every text for the model has its secrets masked here, before it is cut."""

    def __init__(self, program: ToolProgram) -> None:
        settings = program.settings
        self._program = program
        self._settings = settings
        self._environments: dict[int, Environment] = {}
        self._instances: defaultdict[int, dict[type, Instance]] = defaultdict(dict)  # Those of the stateful tools.
        self._agent_data: defaultdict[int, AgentData] = defaultdict(AgentData)
        self._tools = _by_name(_tools_of(program))
        self._classes: dict[str, type] = {}
        if settings.environment.path:
            module = import_source(absolute_source(settings.environment.path), f"{MULTI_TURN}.environment.path")
            self._classes = environment_classes(module)
        self._environment_tools = {name: _by_name(method_tools(kind)) for name, kind in self._classes.items()}
        if settings.agent.is_on:
            self._agent = _agent_of(program)
        if settings.has_own_parser and settings.format not in registry.tool_parsers and program.external_lib:
            import_module(program.external_lib)

    def catalog(self) -> Catalog:
        settings = self._settings
        environment = settings.environment
        reads_calls = self._tools or any(self._environment_tools.values()) or settings.agent.is_on
        if reads_calls and settings.has_own_parser and settings.format not in registry.tool_parsers:
            raise UnusableProgramError(
                f"{MULTI_TURN}.format={settings.format} is none of {', '.join(registry.BUILT_IN_PARSERS)}. To add your "
                "own, use @verl_lite.register_tool_parser in the file of your tools, or in model.external_lib."
            )
        if environment.path and not (environment.name in self._classes if environment.name else self._classes):
            raise UnusableProgramError(
                f"{environment.path} has no class {environment.name + ' ' if environment.name else ''}with a step "
                f"method. It has: {', '.join(self._classes) or 'none'}. Check {MULTI_TURN}.environment.name."
            )
        owners = {name: tool.owner for name, tool in self._tools.items() if isinstance(tool, MethodTool)}
        for owner in owners.values():
            problem = signature_problem(owner, {})
            if problem:
                raise UnusableProgramError(f"the class {problem}")
        for own in self._environment_tools.values():
            _by_name([*self._tools.values(), *own.values()])
        return Catalog(
            schemas=_schemas(self._tools),
            class_tools=frozenset(name for name, tool in self._tools.items() if isinstance(tool, ClassTool)),
            owners={name: owner.__name__ for name, owner in owners.items()},
            calls_per_second={
                name: tool.calls_per_second
                for name, tool in self._tools.items()
                if isinstance(tool, McpTool) and tool.calls_per_second
            },
            environments={name: signature_problem(kind, environment.kwargs) for name, kind in self._classes.items()},
            environment_schemas={name: _schemas(own) for name, own in self._environment_tools.items()},
            agent_columns=self._agent.required_columns if settings.agent.is_on else (),
        )

    async def run_agent(self, task: AgentTask) -> AgentOutcome | Discarded:
        try:
            return outcome_of(await self._agent(task))
        except DiscardEpisode as reason:
            return _discarded(reason)

    def rows(self, split: str) -> list[dict[str, Any]]:
        assert isinstance(self._agent, VerifiersAgent)
        return self._agent.rows(split)

    def parse(self, parser: Parser, text: str, schemas: list[Schema], before: str) -> ParsedTurn:
        return parser.parse(text, schemas, before)

    async def call(self, episode: int, call: ToolCall, state: dict[str, Any]) -> ToolResult | Discarded:
        """`state` is for verl's `agent_data`. An exception is the model's to read, and anything worse is raised."""
        environment = self._environments.get(episode)
        of_the_environment = self._environment_tools[environment.name] if environment else {}
        tool = of_the_environment.get(call.name) or self._tools[call.name]
        fields = {}
        try:
            if isinstance(tool, MethodTool):
                instance = environment if call.name in of_the_environment else self._instances[episode][tool.owner]
                assert instance
                returned = await tool.call_on(instance.object, instance.thread, call.arguments)
            elif isinstance(tool, ClassTool):
                data = self._agent_data[episode]
                vars(data).update(state)
                returned = await tool(call.arguments, data)
                fields = plain(data.extra_fields)
            else:
                returned = await tool(call.arguments)
            response, sources = split_off_pictures(returned.response)
            text = text_of(response)
            pictures = tuple(picture_of(source, self._program.max_pixels) for source in sources)
        except DiscardEpisode as reason:
            return _discarded(reason)
        except BadReturnError:
            raise
        except BadArgumentsError as error:
            return self._result(f"Error: {error}", failed=True)
        except Exception as error:
            # Known secrets go first, since masking by shape could leave a part of one that nothing finds.
            text = masked_error(redaction.for_the_model(f"Error: {call.name} raised {type(error).__name__}: {error}"))
            return self._result(text, failed=True, report=masked_error(describe_error(error)))
        metrics = metrics_of(returned.metrics)
        return self._result(text, reward=reward_of(returned.reward), fields=fields, metrics=metrics, pictures=pictures)

    async def start_tool(self, episode: int, name: str, row: dict[str, Any]) -> Discarded | None:
        """Builds this episode's instance of the class whose method the tool is."""
        tool = self._tools[name]
        assert isinstance(tool, MethodTool)
        instance = Instance()
        self._instances[episode][tool.owner] = instance
        started = await _unless_discarded(instance.start(tool.owner, {}, row))
        return started if isinstance(started, Discarded) else None

    async def reset(self, episode: int, name: str, row: dict[str, Any]) -> Observation | Discarded:
        environment = Environment(name, self._program.longest_text, self._program.max_pixels)
        self._environments[episode] = environment
        kwargs = deepcopy(self._settings.environment.kwargs)
        return await _unless_discarded(environment.reset(self._classes[name], kwargs, row))

    async def step(self, episode: int, reply: str, reasoning: str) -> Observation | Discarded:
        return await _unless_discarded(self._environments[episode].step(reply, reasoning))

    async def close(self, episode: int) -> Discarded | None:
        self._agent_data.pop(episode, None)
        instances = [*self._instances.pop(episode, {}).values(), self._environments.pop(episode, None)]
        return await _unless_discarded(_close_all([instance for instance in instances if instance]))

    def _result(self, whole: str, **facts: Any) -> ToolResult:
        masked = redaction.for_the_model(whole)
        text = _shortened(masked, self._settings.max_tool_response_length, self._settings.tool_response_truncate_side)
        shown = plain_text(text) if len(text) <= self._program.longest_text else None
        return ToolResult(shown, was_cut=text is not masked, was_masked=masked != whole, **facts)


def _tools_of(program: ToolProgram) -> list[Tool]:
    tools: list[Tool] = []
    source = program.settings.function_tool_path
    if source:
        tools += function_tools(import_source(absolute_source(source), f"{MULTI_TURN}.function_tool_path"))
    for entry in program.entries:
        if isinstance(entry, McpEntry):
            tools += mcp_tools(entry)
        else:
            tools.append(ClassTool(entry))
    return tools


def _agent_of(program: ToolProgram) -> UsersAgent:
    config = program.settings.agent
    point_clients_at(program.base_url or NO_ENDPOINT_YET, config.model, program.env_vars)
    if config.path:
        return FunctionAgent(config)
    return CommandAgent(config) if config.command else VerifiersAgent(config)


def _by_name(tools: Sequence[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) is not tool:
            raise UnusableProgramError(f"two tools are named {tool.name}. Rename one.")
    return named


def _schemas(tools: dict[str, Tool]) -> dict[str, Schema]:
    return {name: _shown_schema(tool) for name, tool in tools.items()}


def _shown_schema(tool: Tool) -> Schema:
    schema = plain(tool.schema())
    try:
        check_schema(schema)
        if parameters := schema["function"].get("parameters"):
            schema["function"]["parameters"] = with_references_inlined(parameters)
    except SchemaError as error:
        raise UnusableProgramError(f"the schema of the tool {tool.name} {error}.") from None
    return redaction.values_for_the_model(schema)


async def _close_all(instances: list[Instance]) -> None:
    """Each gets its turn, even where another raises."""
    async with AsyncExitStack() as closing:
        for instance in instances:
            closing.push_async_callback(instance.close)


async def _unless_discarded(work: Awaitable[Any]) -> Any:
    try:
        return await work
    except DiscardEpisode as reason:
        return _discarded(reason)


def _discarded(reason: DiscardEpisode) -> Discarded:
    return Discarded(masked_error(redaction.redact(plain_text(reason))) or "It gave no reason.")


def _shortened(text: str, limit: int | None, side: str) -> str:
    """`side` is the part that is cut out. The markers are verl's."""
    if limit is None or len(text) <= limit:
        return text
    if side == "left":
        return f"(truncated)...{text[-limit:]}"
    if side == "right":
        return f"{text[:limit]}...(truncated)"
    half = limit // 2
    return f"{text[:half]}...(truncated)...{text[len(text) - half :]}"
