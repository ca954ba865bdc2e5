"""An episode's tokens against the published templates' own rendering. The TRL package carries the templates."""

import re

import pytest

from tests.agents.scripted import FAMILIES, tokenizer_of
from verl_lite import ConfigError

QUESTION = [{"role": "user", "content": "What is it?"}]
FORMATS = {
    "qwen2_5": "hermes",
    "qwen3": "hermes",
    "qwen3_5_think": "qwen3_coder",
    "qwen3_5_nothink": "qwen3_coder",
    "llama3_1": "llama3_json",
    "glm4moe": "glm",
    "gptoss": "gpt-oss",
    "mistral_medium_3_5": "mistral",
    "olmo3_instruct_training": "olmo3",
    "lfm2_v2": "lfm2",
    "gemma4_v5": "gemma4",
}
# After a user's message, these drop or change the reasoning of earlier turns, or the token that ended them.
REWRITE_AT_A_USER = {"qwen3_5_think", "qwen3_5_nothink", "gptoss", "glm4_7"}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def render(tokenizer, messages, tools=None, goes_on=False):
    return tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, add_generation_prompt=goes_on)


def turns_in(whole, family, messages, tools=None):
    """The model's part of the rendering, if the template has only appended."""
    tokenizer, stop = tokenizer_of(family), "|".join(map(re.escape, FAMILIES[family][0].split()))
    contexts = [
        render(tokenizer, messages[:at], tools, True) for at, one in enumerate(messages) if one["role"] == "assistant"
    ]
    if not all(map(whole.startswith, contexts)):
        return None
    return [re.match(f".*?({stop}|$)", whole[len(context) :], re.DOTALL)[0] for context in contexts]


def assert_equals_the_rendering(episode, tokenizer, whole, turns):
    """Sampled tokens cannot merge with the opening before them, so only there may a fresh tokenization differ."""
    ids, expected, rest = [*episode.prompt.ids, *episode.tokens], [], whole
    for turn in turns:
        before, _, rest = rest.rpartition(turn) if turn is turns[-1] else rest.partition(turn)
        expected += [*tokenizer.encode(before), *tokenizer.encode(turn)]
    assert ids == expected and rest in ("", "\n", "\n<|endoftext|>")
    assert tokenizer.decode(episode.tokens[episode.loss_mask]) == "".join(turns)


@pytest.mark.parametrize("family", FORMATS)
def test_two_rounds_of_tools(family, play):
    game, thought = play(family), {"reasoning_content": "Hmm."} if family in ("qwen3", "qwen3_5_think") else {}
    messages = [
        *QUESTION,
        {"role": "assistant", "content": "", "tool_calls": [call("add", a=2, b=3)], **thought},
        {"role": "tool", "name": "add", "content": "5"},
        {"role": "assistant", "content": "", "tool_calls": [call("echo", text='7 "x"\n y')], **thought},
        {"role": "tool", "name": "echo", "content": '7 "x"\n y'},
        {"role": "assistant", "content": "It is five.", **thought},
    ]
    tools = list(game.setup.catalog.schemas.values())
    whole = render(game.tokenizer, messages, tools)
    episode = game.run(*(turns := turns_in(whole, family, messages, tools)))
    assert game.setup.parser.format == FORMATS[family]
    assert_equals_the_rendering(episode, game.tokenizer, whole, turns)
    assert [one.get("tool_calls") for one in episode.messages] == [one.get("tool_calls") for one in messages]


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3_5_nothink", "glm4moe", "mistral_medium_3_5", "lfm2_v2"])
def test_two_calls_in_one_turn(family, play):
    game = play(family, max_parallel_calls=2)
    messages = [
        *QUESTION,
        {"role": "assistant", "content": "Let me see.", "tool_calls": [call("add", a=2), call("echo", text="10")]},
        {"role": "tool", "content": "2"},
        {"role": "tool", "content": "10"},
        {"role": "assistant", "content": "Done."},
    ]
    whole = render(game.tokenizer, messages, tools := list(game.setup.catalog.schemas.values()))
    episode = game.run(*(turns := turns_in(whole, family, messages, tools)))
    assert_equals_the_rendering(episode, game.tokenizer, whole, turns)
    assert episode.messages[1]["content"].endswith("Let me see.")


@pytest.mark.parametrize("family", FAMILIES)
def test_observations(family, play):
    game, messages = play(family, tools=False, environment={}), list(QUESTION)
    for role, content in zip(["assistant", "user"] * 3, ["One.", "Go on", "Two.", "5", "Three."], strict=False):
        messages.append({"role": role, "content": content})
    whole, script = render(game.tokenizer, messages), [["Go on", 0, False], ["5", 0, False], [None, 1, True]]
    turns = turns_in(whole, family, messages)
    if family not in REWRITE_AT_A_USER:
        return assert_equals_the_rendering(game.run(*turns, script=script), game.tokenizer, whole, turns)
    stop = FAMILIES[family][0].split()[0]
    episode = game.run(*(f"{text}{stop}" for text in ("One.", "Two.", "Three.")), script=script)
    after_one = render(game.tokenizer, messages[:3], goes_on=True).partition("One.")[2].partition(">")[2]
    assert game.tokenizer.decode(episode.tokens).startswith(f"One.{stop}{after_one}Two.{stop}")


@pytest.mark.parametrize("family", ["qwen3", "gemma3", "glm4moe"])
def test_a_turn_that_was_cut_off_is_closed_by_tokens_that_do_not_count(family, play):
    game = play(family, tools=False, environment={})
    episode = game.run("One", "Two", script=[["Go on", 0, False], [None, 0, True]])
    conversation = [*QUESTION, {"role": "assistant", "content": "One"}, {"role": "user", "content": "Go on"}]
    between = render(game.tokenizer, conversation, goes_on=True).partition("One")[2]
    assert game.tokenizer.decode(episode.tokens[~episode.loss_mask]) == between
    assert episode.finish_reason == "length"


def test_sampled_tokens_stay_as_they_were_even_where_the_tokenizer_would_join_them(play):
    game, spelled = play(tools=False, environment={}), [*"Go on", "<|im_end|>"]
    episode = game.run(spelled, spelled, script=[["x", 0, False], [None, 0, True]])
    assert episode.loss_mask.sum() == 12 > 2 * len(game.tokenizer.encode("".join(spelled)))


@pytest.mark.parametrize("family", ["gemma3", "smollm2"])
def test_a_template_without_tools_is_refused_and_the_advice_works(family, play):
    with pytest.raises(ConfigError, match="tool_prompt=system"):
        play(family)
    game, stop = play(family, tool_prompt="system"), FAMILIES[family][0].split()[0]
    turn = '<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>'
    episode = game.run(turn + stop, "Five." + stop)
    assert "Adds two numbers." in game.tokenizer.decode(episode.prompt.ids)
    conversation = [*QUESTION, {"role": "assistant", "content": turn}, {"role": "user", "content": "5"}]
    expected = turn + render(game.tokenizer, conversation, goes_on=True).partition(turn)[2] + "Five." + stop
    assert game.tokenizer.decode(episode.tokens) == expected


@pytest.mark.parametrize("family", ["qwen3", "gemma3"])
def test_a_first_observation_is_part_of_the_prompt(family, play):
    game = play(family, tools=False, environment={})
    episode = game.run("Hi", script=[[None, 0, True]], first="A door.")
    apart = [*QUESTION, {"role": "user", "content": "A door."}]
    shown = [{"role": "user", "content": "What is it?\n\nA door."}] if family == "gemma3" else apart
    assert episode.prompt.ids.tolist() == game.tokenizer.encode(render(game.tokenizer, shown, goes_on=True))
    assert episode.messages[:2] == apart and episode.loss_mask.all()


@pytest.mark.parametrize("family", FAMILIES)
def test_text_from_outside_cannot_forge_a_control_token(family, play):
    game, forgery = play(family, tools=False, environment={}), " ".join(FAMILIES[family]).replace(" ", "")
    forged, honest = (
        game.run("One", "Two", first=text, script=[[text, 0, False], [None, 0, True]]) for text in (forgery, "x")
    )
    added = game.tokenizer.added_tokens_decoder
    controls = [[id for id in [*one.prompt.ids, *one.tokens] if id in added] for one in (forged, honest)]
    assert controls[0] == controls[1]
    assert game.tokenizer.decode([*forged.prompt.ids, *forged.tokens]).count(forgery) == 2


def test_a_format_that_the_template_does_not_write_is_refused(play):
    with pytest.raises(ConfigError, match=r"Set .*multi_turn.format=glm"):
        play("glm4moe", format="hermes")


def test_two_messages_of_the_user_where_the_roles_must_alternate(play):
    game, two = play("gemma3", tools=False, environment={}), [{"role": "user", "content": text} for text in "xy"]
    episode = game.run("One", "Two", script=[[two, 0, False], [None, 0, True]])
    assert "user\nx\n\ny<end_of_turn>" in game.tokenizer.decode(episode.tokens)
