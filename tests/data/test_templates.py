"""Published chat templates, and histories with tool calls."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from pydantic import ValidationError

from verl_lite.config.schema import DataConfig
from verl_lite.errors import DataError

SYSTEM = {"role": "system", "content": "Be brief."}
USER = {"role": "user", "content": "What is 3 + 4?"}
ASSISTANT = {"role": "assistant", "content": "It is seven."}
RESULT = {"role": "tool", "name": "add", "tool_call_id": "call00000", "content": "Seven"}


@cache
def published(name):
    return Path(find_spec("trl").origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text()


def call(arguments, **others):
    function = {"name": "add_up", "arguments": arguments}
    return {"role": "assistant", "tool_calls": [{"id": "call00000", "type": "function", "function": function}]} | others


@pytest.fixture
def render(load, chat_tokenizer):
    def rendered(template, *messages, **keys):
        kwargs = {"chat_template": template}
        prompts = load([{"prompt": messages}], apply_chat_template_kwargs=kwargs, max_prompt_length=9999, **keys)
        return chat_tokenizer.decode(prompts[0].ids)

    return rendered


@pytest.mark.parametrize("name", ["idefics2", "idefics3", "llava_next", "smolvlm", "qwen2_5_vl", "gemma3"])
@pytest.mark.parametrize("messages", [[USER], [SYSTEM, USER, ASSISTANT, {"role": "user", "content": "Sure?"}]])
def test_a_template_that_reads_typed_parts_gets_each_text_once(render, name, messages):
    text = render(published(name), *messages)
    assert [text.count(message["content"]) for message in messages] == [1] * len(messages)
    assert "'type'" not in text


def test_only_the_roles_that_need_parts_get_them(render):
    template = "{% for m in messages %}{{ m.content[0].text if m.role == 'user' else m.content }}|{% endfor %}"
    assert render(template, SYSTEM, USER) == "Be brief.|What is 3 + 4?|"


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_a_template_that_drops_a_text_is_refused_even_if_it_stands_elsewhere(render, role):
    template = f"{{% for m in messages if m.role != '{role}' %}}{{{{ m.content }}}}{{% endfor %}}"
    messages = [message | {"content": "same"} for message in (SYSTEM, USER, ASSISTANT, RESULT)]
    with pytest.raises(DataError, match=f"row 1: the chat template drops the text .* '{role}'"):
        render(template, *messages)


@pytest.mark.parametrize(("name", "content", "lost"), [("smollm2", "", "tool calls"), ("llama3_1", "Let me.", "text")])
def test_a_template_that_drops_part_of_a_turn_with_a_call_is_refused(render, name, content, lost):
    with pytest.raises(DataError, match=f"drops the {lost} of a message with the role 'assistant'"):
        render(published(name), USER, call({"a": 3}, content=content), RESULT)


def test_a_template_may_trim_a_text_and_leave_out_earlier_reasoning(render):
    thinks = {"role": "assistant", "content": "<think>Hm.</think> It is seven. "}
    text = render(published("qwen3"), USER, thinks, USER)
    assert "It is seven." in text and "Hm." not in text


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_coder", "llama3_1", "gemma4", "deepseekv3"])
def test_a_history_in_openais_form_gives_the_same_prompt(render, name):
    expected = render(published(name), USER, call({"a": "thrée"}, content=""), RESULT)
    assert "thrée" in expected and "\\" not in expected
    as_text = call(json.dumps({"a": "thrée"}))
    for turn in (as_text | {"content": None}, as_text, as_text | {"tool_calls": json.dumps(as_text["tool_calls"])}):
        assert render(published(name), USER, turn, RESULT) == expected


@pytest.mark.parametrize(("arguments", "cause"), [('{"a": ', "not valid JSON"), ("[1]", "must be an object")])
def test_broken_arguments_are_refused(render, arguments, cause):
    with pytest.raises(DataError, match=f"row 1: 'arguments' (is )?{cause}"):
        render(published("qwen2_5"), USER, call(arguments, content=""), RESULT)


@pytest.mark.parametrize(("name", "shown"), [("llama3_2", "Today Date: 04 Mar 2021"), ("gptoss", "date: 2021-03-04")])
def test_a_template_prints_the_runs_date(render, name, shown):
    assert shown in render(published(name), USER, template_date="2021-03-04")


def test_a_date_must_be_one():
    with pytest.raises(ValidationError, match="isoformat"):
        DataConfig(template_date="4 March")
