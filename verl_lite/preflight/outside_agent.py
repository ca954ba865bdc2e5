"""Checks that the chat template and the rows can work with the user's own agent."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from verl_lite.config.multi_turn import MULTI_TURN, VERIFIERS_PREFIX
from verl_lite.config.schema import Config
from verl_lite.data.processor import processor_of
from verl_lite.data.prompts import PromptSet
from verl_lite.data.records import Place, Record, plain_name
from verl_lite.errors import ConfigError, DataError
from verl_lite.preflight.agent import inspect_agent
from verl_lite.supervisor.calls import Call, CallFailedError
from verl_lite.tools.calls import Catalog
from verl_lite.tools.request_template import RequestTemplate
from verl_lite.tools.setup import AgentSetup, start_supervisor

SAMPLE_TOOL = {
    "type": "function",
    "function": {
        "name": "sample_tool",
        "description": "A tool to try the template with.",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "Any text."}}},
    },
}
READING_ROWS_S = 1800  # An environment may download its data set.


def inspect_outside_agent(config: Config, catalog: Catalog, tokenizer: Any, stop_tokens: tuple[int, ...]) -> AgentSetup:
    """Nobody knows yet whether the agent will send tools. So a template that cannot show them only refuses those."""
    settings = config.actor_rollout_ref.rollout.multi_turn
    if find_spec("aiohttp") is None:
        raise ConfigError('An agent needs aiohttp. Run pip install ".[agents]" in the verl_lite checkout.')
    setup = inspect_agent(config, catalog, tokenizer, stop_tokens)
    try:
        setup = inspect_agent(config, replace(catalog, schemas={"sample_tool": SAMPLE_TOOL}), tokenizer, stop_tokens)
    except ConfigError as error:
        if settings.format:
            raise
        setup = replace(setup, why_no_tools=str(error))
    template = RequestTemplate(
        tokenizer, config.data, settings, catalog, tuple(setup.template.end_tokens), processor_of(config)
    )
    return replace(setup, catalog=catalog, template=template)


def check_columns(setup: AgentSetup, *splits: PromptSet) -> None:
    columns = set().union(*(prompts.column_names for prompts in splits))
    for name in setup.catalog.agent_columns:
        if plain_name(name) not in map(plain_name, columns):
            raise ConfigError(
                f"The agent ({setup.settings.agent.description}) is missing a required argument: {name!r}. It can get "
                "base_url, api_key, model, messages, data_source, ground_truth, extra_info, what "
                f"{MULTI_TURN}.agent.kwargs holds, and the columns: {', '.join(sorted(columns))}."
            )


def rows_of_verifiers(config: Config, source: str) -> Iterator[tuple[Place, Record]]:
    """The environment is the user's code, so it is loaded in a supervised process."""
    name = config.actor_rollout_ref.rollout.multi_turn.agent.verifiers
    split = source.removeprefix(VERIFIERS_PREFIX)
    if not name or split not in ("train", "eval"):
        raise DataError(
            f"{source} cannot be read. With {MULTI_TURN}.agent.verifiers, write {VERIFIERS_PREFIX}train or "
            f"{VERIFIERS_PREFIX}eval."
        )
    with closing(start_supervisor(config, timeout_s=READING_ROWS_S)) as supervisor:
        call = Call(("rows", split))
        supervisor.submit([call])
        try:
            rows = call.future.result()
        except CallFailedError as error:
            raise DataError(f"Reading the {split} rows of the verifiers environment {name} {error}") from None
    if not rows:
        raise DataError(
            f"The verifiers environment {name} has no {split} rows. Set data.train_files and data.val_files; "
            "the second may be null."
        )
    for number, row in enumerate(rows, 1):
        yield Place(source, number), row
