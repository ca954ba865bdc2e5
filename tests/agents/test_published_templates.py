"""Every chat template that the TRL package carries either round-trips a call, or is refused with the reason."""

import re
from collections import Counter

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from tests.agents.chat import USER_CODE, results
from tests.agents.conftest import Play, catalog_of
from tests.agents.scripted import TEMPLATES, config_with, tokenizer_of
from verl_lite import ConfigError
from verl_lite.data.rows import parse_row
from verl_lite.episodes.agent import Agent
from verl_lite.preflight.agent import inspect_agent
from verl_lite.tools.calls import Catalog, ToolCall

PROPERTIES = {"city": {"type": "string", "description": "Where."}, "days": {"type": "integer", "description": "When."}}
FUNCTION = {"name": "forecast", "description": "Tells.", "parameters": {"type": "object", "properties": PROPERTIES}}
TOOLS = [{"type": "function", "function": FUNCTION}]
CATALOG = Catalog({"forecast": TOOLS[0]}, frozenset(), {})
CALL = ToolCall("forecast", {"city": "Le Mans", "days": 3})
QUESTION = {"role": "user", "content": "Will it rain?"}
REASONS = {
    "shows no tools": "it does not show forecast|cannot take several turns",
    "has another format": "No built-in parser reads a call",
    "writes no calls": "nothing says how the model writes one",
}


def byte_tokenizer(template=None):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: id for id, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(False, use_regex=False)
    bytewise.decoder = decoders.ByteLevel()
    special = {"bos_token": "<bos>", "eos_token": "<eos>"}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, chat_template=template, **special)


def outcome_with(tokenizer):
    """The format that reads the template's calls, or the reason for its refusal."""
    config = config_with()
    try:
        setup = inspect_agent(config, CATALOG, tokenizer, (tokenizer.eos_token_id,))
    except ConfigError as error:
        (reason,) = [reason for reason, pattern in REASONS.items() if re.search(pattern, str(error))]
        return reason
    prompt = setup.template.render(parse_row({"prompt": [QUESTION]}, config.data))
    assert "Will it rain?" in prompt and "forecast" in prompt
    function = {"name": CALL.name, "arguments": CALL.arguments}
    turn = {"role": "assistant", "content": "", "tool_calls": [{"id": "call00000", "function": function}]}
    result = {"role": "tool", "name": "forecast", "content": "Sunny."}
    messages = [QUESTION, turn, result | {"tool_call_id": "call00000"}]
    called = tokenizer.apply_chat_template(messages[:2], tools=TOOLS, tokenize=False)
    written = called.partition("Will it rain?")[2]
    assert setup.parser.parse(written, TOOLS, before="").calls == [CALL]
    between = tokenizer.decode(setup.template.between_turns(-1, [result], TOOLS))
    whole = tokenizer.apply_chat_template(messages, tools=TOOLS, tokenize=False, add_generation_prompt=True)
    assert "Sunny." in between and whole.endswith(between)
    return setup.parser.format


def test_every_template_round_trips_a_call_or_is_refused():
    tokenizer = byte_tokenizer()
    outcomes = {}
    for path in sorted(TEMPLATES.glob("*.jinja")):
        tokenizer.chat_template = path.read_text()
        try:
            outcomes[path.stem] = outcome_with(tokenizer)
        except Exception as error:
            error.add_note(f"The template is {path.name}.")
            raise
    print(Counter(outcomes.values()))
    expected = {"mistral_large_4": "mistral", "olmo3_instruct": "olmo3", "lfm2_2_5": "lfm2", "gemma4": "gemma4"}
    expected |= {"smollm2": "shows no tools", "inkling": "has another format", "lfm2": "writes no calls"}
    assert {name: outcomes[name] for name in expected} == expected
    assert sum(outcome not in REASONS for outcome in outcomes.values()) >= 100


def test_a_template_that_writes_no_calls_is_known_by_its_vocabulary():
    tokenizer = byte_tokenizer((TEMPLATES / "lfm2.jinja").read_text())
    tokenizer.add_tokens(["<|tool_call_start|>", "<|tool_call_end|>"], special_tokens=True)
    assert inspect_agent(config_with(), CATALOG, tokenizer, ()).parser.format == "lfm2"


def test_a_template_that_writes_no_calls_is_known_by_what_it_asks_for():
    template = "{{ tools }} Answer with <|tool_call|>. {{ messages | map(attribute='content') | join }}"
    assert inspect_agent(config_with(), CATALOG, byte_tokenizer(template), ()).parser.format == "granite"
    with pytest.raises(ConfigError, match="format=granite"):
        inspect_agent(config_with(format="hermes"), CATALOG, byte_tokenizer(template), ())


def test_gemma_4_stops_for_its_results_and_each_has_its_own_name():
    tokenizer = tokenizer_of("gemma4_v5")
    template = inspect_agent(config_with(), CATALOG, tokenizer, (tokenizer.eos_token_id,)).template
    waits = tokenizer.convert_tokens_to_ids("<|tool_response>")
    two = [{"role": "tool", "name": name, "content": "1"} for name in ("forecast", "other")]
    assert waits in template.end_tokens
    between = tokenizer.decode(template.between_turns(waits, two, TOOLS))
    assert between.startswith("response:forecast{") and "<|tool_response>response:other{" in between


@pytest.mark.slow
def test_granites_own_tokenizer_and_the_calls_that_its_model_writes():
    tokenizer = transformers.AutoTokenizer.from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct")
    config = config_with(function_tool_path=str(USER_CODE))
    setup = inspect_agent(config, catalog_of(function_tool_path=str(USER_CODE)), tokenizer, (tokenizer.eos_token_id,))
    game = Play(config, tokenizer, setup, Agent(config, setup))
    call = '[{"name": "add", "arguments": {"a": 2, "b": 3}}]'
    turns = [f"{text}<|end_of_text|>" for text in (f"<|tool_call|>{call}", f"<tool_call>{call}", "Five.")]
    try:
        episode = game.run(*turns)
    finally:
        game.agent.close()
    assert results(episode) == ["5", "5"]
    between = "\n<|start_of_role|>tool<|end_of_role|>5<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>"
    assert tokenizer.decode(episode.tokens) == between.join(turns)
