"""Chooses the parser that reads the model's calls, and refuses a run whose calls no parser would read."""

from dataclasses import replace
from typing import Any

from verl_lite.config.multi_turn import MULTI_TURN, MultiTurnConfig
from verl_lite.errors import ConfigError
from verl_lite.registry import BUILT_IN_PARSERS
from verl_lite.tools.calls import ToolCall
from verl_lite.tools.formats import FORMATS
from verl_lite.tools.parsers import Parser
from verl_lite.tools.template import ChatTemplate

SAMPLE = "two words"
ARGUMENTS = {"count": 2, "text": SAMPLE}
PARAMETERS = {"type": "object", "properties": {"count": {"type": "integer"}, "text": {"type": "string"}}}
OTHER_WAYS = (
    f"Register a parser for it (see docs/agents.md), or set {MULTI_TURN}.tool_prompt=system to ask the model for "
    "calls in the hermes format."
)


def choose_parser(
    settings: MultiTurnConfig, parser: Parser, template: ChatTemplate, tokenizer: Any, tool: str
) -> Parser:
    """The right parser is the one that reads back a call of this tool, as the template writes it."""
    if parser.format == "tokenizer" and not parser.response_template:
        raise ConfigError(f"{MULTI_TURN}.format=tokenizer, but the tokenizer has no response_template.")
    if settings.tool_prompt == "system" and parser.format != "hermes":
        raise ConfigError(f"{MULTI_TURN}.tool_prompt=system asks for calls as hermes reads them, not {parser.format}.")
    if settings.tool_prompt != "template" or parser.format not in BUILT_IN_PARSERS:
        return parser
    written = template.written_call(tool, ARGUMENTS)
    if SAMPLE not in written:
        return _choose_by_markup(settings, parser, template, tokenizer)
    candidates = [*FORMATS, "tokenizer"] if parser.response_template else [*FORMATS]
    fitting = [name for name in candidates if _reads_back(replace(parser, format=name), written, tool)]
    if not fitting:
        raise ConfigError(f"No built-in parser reads a call as the chat template writes it: {written!r}.\n{OTHER_WAYS}")
    if settings.format and settings.format not in fitting:
        raise ConfigError(
            f"{MULTI_TURN}.format={settings.format} cannot read a call as the chat template writes it: {written!r}.\n"
            f"Set {MULTI_TURN}.format={fitting[0]}, or leave it unset."
        )
    return replace(parser, format=settings.format or fitting[0])


def _reads_back(parser: Parser, written: str, tool: str) -> bool:
    schemas = [{"type": "function", "function": {"name": tool, "parameters": PARAMETERS}}]
    return parser.parse(written, schemas, before="").calls == [ToolCall(tool, ARGUMENTS)]


def _choose_by_markup(settings: MultiTurnConfig, parser: Parser, template: ChatTemplate, tokenizer: Any) -> Parser:
    """Some templates show tools and write no calls. Granite's prompt names its markup, and LFM2's vocabulary has it."""
    prompt = template.prompt_with_tools()
    asked_for = [name for name, format in FORMATS.items() if format.sign in prompt]
    if settings.format:
        if asked_for and settings.format not in (*asked_for, "tokenizer"):
            raise ConfigError(
                f"{MULTI_TURN}.format={settings.format} cannot read the calls that the chat template asks for, with "
                f"{FORMATS[asked_for[0]].sign}.\nSet {MULTI_TURN}.format={asked_for[0]}, or leave it unset."
            )
        return parser
    vocabulary = tokenizer.get_added_vocab()
    found = asked_for or [name for name, format in FORMATS.items() if format.sign in vocabulary]
    if found:
        return replace(parser, format=found[0])
    if parser.response_template and "tool_calls" in parser.response_template["fields"]:
        return replace(parser, format="tokenizer")
    raise ConfigError(
        "The chat template shows the tools but writes no calls, so nothing says how the model writes one.\n"
        f"Set {MULTI_TURN}.format to one of {', '.join(FORMATS)}. {OTHER_WAYS.replace('Register', 'Or register')}"
    )
