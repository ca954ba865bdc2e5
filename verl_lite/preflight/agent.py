"""Imports the tools and environments, and checks that the chat template and the rows can work with them."""

from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from verl_lite.config.multi_turn import MULTI_TURN, MultiTurnConfig
from verl_lite.config.schema import Config
from verl_lite.data.cells import read_cell
from verl_lite.data.processor import processor_of
from verl_lite.data.prompts import Prompt
from verl_lite.data.records import BadRow
from verl_lite.errors import ConfigError, DataError
from verl_lite.preflight.call_format import choose_parser
from verl_lite.supervisor.calls import CallFailedError
from verl_lite.tools.calls import Catalog
from verl_lite.tools.formats import FORMATS
from verl_lite.tools.parsers import Parser
from verl_lite.tools.row_settings import tools_kwargs_of
from verl_lite.tools.setup import AgentSetup, start_supervisor
from verl_lite.tools.template import ChatTemplate

VERLS_LOOPS = ("", "tool_agent", "single_turn_agent")
SAMPLE = "sample"


def read_catalog(config: Config) -> Catalog:
    settings = config.actor_rollout_ref.rollout.multi_turn
    with closing(start_supervisor(config, describes=True)) as supervisor:
        try:
            catalog: Catalog = supervisor.facts().result()
        except CallFailedError as error:
            if settings.agent.is_on:
                raise ConfigError(f"The agent ({settings.agent.description}) cannot be used: {error}") from None
            tools = [settings.function_tool_path, settings.tool_config_path, settings.mcp_config_path]
            files = filter(None, [*tools, settings.environment.path])
            raise ConfigError(f"The code of {' and '.join(files)} cannot be used: {error}") from None
    return catalog


def inspect_agent(config: Config, catalog: Catalog, tokenizer: Any, stop_tokens: tuple[int, ...]) -> AgentSetup:
    settings = config.actor_rollout_ref.rollout.multi_turn
    template = ChatTemplate(tokenizer, config.data, settings, catalog, stop_tokens, processor_of(config))
    try:
        template.between_turns(-1, [{"role": "user", "content": SAMPLE}], [])
    except BadRow as error:
        raise ConfigError(f"The model cannot take several turns: {error}.") from None
    parser = Parser(settings.format or "hermes", template.opening, getattr(tokenizer, "response_template", None))
    if catalog.all_schemas:
        _check_that_tools_are_shown(settings, template, catalog)
        parser = choose_parser(settings, parser, template, tokenizer, next(iter(catalog.all_schemas)))
        # A generation config may lack the token on which a turn waits for results. The model would then invent them.
        stop = FORMATS[parser.format].stop if parser.is_ours else None
        if stop in tokenizer.get_added_vocab():
            stop_tokens = (*stop_tokens, tokenizer.convert_tokens_to_ids(stop))
            template = ChatTemplate(tokenizer, config.data, settings, catalog, stop_tokens, processor_of(config))
    return AgentSetup(settings, catalog, template, parser)


def _check_that_tools_are_shown(settings: MultiTurnConfig, template: ChatTemplate, catalog: Catalog) -> None:
    result = {"role": "tool", "name": next(iter(catalog.all_schemas))}
    schemas = list(catalog.all_schemas.values())
    try:
        hidden = template.hidden_tools() if settings.tool_prompt == "template" else []
        if hidden:
            raise BadRow(f"it does not show {', '.join(hidden)}" if template.is_templated else "none is in use")
        one, other = (template.between_turns(-1, [result | {"content": text}], schemas) for text in ("a", "b b"))
        if one == other:
            raise BadRow("it does not show their results")
    except BadRow as error:
        raise ConfigError(
            f"The model's chat template cannot be used with tools: {error}.\n"
            f"Set {MULTI_TURN}.tool_prompt=system to describe them in a system message, or tool_prompt=none if your "
            "prompts already do. Or give a template in actor_rollout_ref.model.custom_chat_template."
        ) from None


def check_rows(setup: AgentSetup, prompts: Iterable[Prompt]) -> None:
    environments = Counter[str | None]()
    with_tools = 0
    key = f"{MULTI_TURN}.environment"
    for prompt in prompts:
        loop = read_cell(prompt.columns, "agent_name")
        if isinstance(loop, str) and loop not in VERLS_LOOPS and not setup.settings.agent.is_on:
            raise DataError(
                f"{prompt.origin} names the agent loop {loop!r}, and verl's custom loops are not supported. "
                "Write it as an agent (see docs/own-agents.md), or as an environment with no column agent_name."
            )
        name = setup.environment_of(prompt)
        if name:
            if name not in setup.catalog.environments:
                raise DataError(
                    f"{prompt.origin} names the environment {name!r}, but {key}.path has only: "
                    f"{', '.join(setup.catalog.environments)}."
                )
            problem = setup.catalog.environments[name]
            if problem:
                raise ConfigError(f"The environment {problem}")
        if setup.catalog.class_tools:
            try:
                tools_kwargs_of(prompt)
            except BadRow as error:
                raise DataError(f"{prompt.origin}: {error}.") from None
        environments[name] += 1
        with_tools += bool(setup.template.schemas_for(prompt))
    if setup.catalog.environments and set(environments) == {None}:
        raise ConfigError(
            f"No row has an environment. Set {key}.name to one of: {', '.join(setup.catalog.environments)}."
        )
    if setup.catalog.schemas and not with_tools:
        raise DataError("No row can use a tool. Check the rows' agent_name and extra_info.tool_selection.")


def describe_agent(setup: AgentSetup | None) -> dict[str, str]:
    """Lines for the banner."""
    facts = {}
    if setup and setup.settings.agent.is_on:
        calls = (
            "the chat template cannot show tools" if setup.why_no_tools else f"calls are read as {setup.parser.format}"
        )
        facts["agent"] = f"{setup.settings.agent.description}; {calls}"
    if setup and setup.catalog.all_schemas:
        facts["tools"] = f"{', '.join(setup.catalog.all_schemas)}; calls are read as {setup.parser.format}"
        facts["tool rewards"] = 'not added to the score; the reward function gets them in extra_info["tool_rewards"]'
    if setup and setup.settings.environment.path:
        environment = setup.settings.environment
        facts["environment"] = f"{environment.name or 'the one that each row names'} in {environment.path}"
    return facts
