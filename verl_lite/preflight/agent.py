"""Imports the tools and environments, and checks that the chat template and the rows can work with them."""

import logging
from collections import Counter
from collections.abc import Iterable
from contextlib import closing
from dataclasses import replace
from typing import Any

from verl_lite.config.multi_turn import MULTI_TURN, MultiTurnConfig
from verl_lite.config.schema import Config
from verl_lite.data.prompts import Prompt
from verl_lite.data.records import BadRow
from verl_lite.errors import ConfigError, DataError
from verl_lite.registry import BUILT_IN_PARSERS
from verl_lite.supervisor.calls import CallFailedError
from verl_lite.tools.calls import Catalog, ToolCall
from verl_lite.tools.parsers import Parser
from verl_lite.tools.setup import AgentSetup, start_supervisor
from verl_lite.tools.template import ChatTemplate

log = logging.getLogger("verl_lite")
VERLS_LOOPS = ("", "tool_agent", "single_turn_agent")
SAMPLE = "sample"


def read_catalog(config: Config) -> Catalog:
    settings = config.actor_rollout_ref.rollout.multi_turn
    with closing(start_supervisor(config, describes=True)) as supervisor:
        try:
            catalog: Catalog = supervisor.facts().result()
        except CallFailedError as error:
            files = filter(None, [settings.function_tool_path, settings.tool_config_path, settings.environment.path])
            raise ConfigError(f"The code of {' and '.join(files)} cannot be used: {error}") from None
    return catalog


def inspect_agent(config: Config, catalog: Catalog, tokenizer: Any, stop_tokens: tuple[int, ...]) -> AgentSetup:
    settings = config.actor_rollout_ref.rollout.multi_turn
    template = ChatTemplate(tokenizer, config.data, settings, catalog.schemas, stop_tokens)
    try:
        template.between_turns(-1, [{"role": "user", "content": SAMPLE}], [])
    except BadRow as error:
        raise ConfigError(f"The model cannot take several turns: {error}.") from None
    parser = Parser(settings.format or "hermes", template.opening, getattr(tokenizer, "response_template", None))
    if catalog.schemas:
        _check_that_tools_are_shown(settings, template, catalog)
        parser = _choose_parser(settings, parser, template, catalog)
    return AgentSetup(settings, catalog, template, parser)


def _check_that_tools_are_shown(settings: MultiTurnConfig, template: ChatTemplate, catalog: Catalog) -> None:
    result, schemas = {"role": "tool", "name": next(iter(catalog.schemas))}, list(catalog.schemas.values())
    try:
        if settings.tool_prompt == "template" and (hidden := template.hidden_tools()):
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


def _choose_parser(settings: MultiTurnConfig, parser: Parser, template: ChatTemplate, catalog: Catalog) -> Parser:
    """The right parser is the one that reads a call back as the template writes it."""
    if parser.format == "tokenizer" and not parser.response_template:
        raise ConfigError(f"{MULTI_TURN}.format=tokenizer, but the tokenizer has no response_template.")
    if settings.tool_prompt == "system" and parser.format != "hermes":
        raise ConfigError(f"{MULTI_TURN}.tool_prompt=system asks for calls as hermes reads them, not {parser.format}.")
    if settings.tool_prompt != "template" or parser.format not in BUILT_IN_PARSERS:
        return parser
    call = ToolCall(next(iter(catalog.schemas)), {SAMPLE: SAMPLE})
    if SAMPLE not in (written := template.written_call(call.name, call.arguments)):
        return parser
    known = [name for name in BUILT_IN_PARSERS if name != "tokenizer" or parser.response_template]
    fitting = [name for name in known if replace(parser, format=name).parse(written, []).calls == [call]]
    if fitting and not settings.format:
        return replace(parser, format=fitting[0])
    if parser.format not in fitting:
        advice = f"Set {MULTI_TURN}.format={fitting[0]}." if fitting else "Register a parser (see docs/agents.md)."
        log.warning(
            f"The {parser.format} parser cannot read a call as the chat template writes it: {written!r}. {advice}"
        )
    return parser


def check_rows(setup: AgentSetup, prompts: Iterable[Prompt]) -> None:
    environments, with_tools, key = Counter[str | None](), 0, f"{MULTI_TURN}.environment"
    for prompt in prompts:
        if isinstance(loop := prompt.columns.get("agent_name"), str) and loop not in VERLS_LOOPS:
            raise DataError(
                f"{prompt.origin} names the agent loop {loop!r}, and verl's custom loops are not supported. "
                "Write it as an environment (see docs/agents.md), and remove the column agent_name."
            )
        if name := setup.environment_of(prompt):
            if name not in setup.catalog.environments:
                raise DataError(
                    f"{prompt.origin} names the environment {name!r}, but {key}.path has only: "
                    f"{', '.join(setup.catalog.environments)}."
                )
            if problem := setup.catalog.environments[name]:
                raise ConfigError(f"The environment {problem}")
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
    if setup and setup.catalog.schemas:
        facts["tools"] = f"{', '.join(setup.catalog.schemas)}; calls are read as {setup.parser.format}"
        facts["tool rewards"] = 'not added to the score; the reward function gets them in extra_info["tool_rewards"]'
    if setup and (environment := setup.settings.environment).path:
        facts["environment"] = f"{environment.name or 'the one that each row names'} in {environment.path}"
    return facts
