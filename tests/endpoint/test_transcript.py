"""What is trained is what was sampled, once, in the context that was sent."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import openai
import pytest

from tests.agents.chat import END, call
from tests.agents.scripted import FAMILIES
from tests.endpoint.test_apis import FUNCTION, PARAMETERS, QUESTION, TOOLS
from tests.runs import wait_until
from verl_lite.utils import redaction

RETRY = {"x-stainless-retry-count": "1"}
CALL = {"id": "call00000", "type": "function", "function": {"name": "double", "arguments": {"a": 2}}}


def said(text, role="assistant"):
    return {"role": role, "content": text}


def stock(served, messages, **options):
    return served.tokenizer.apply_chat_template(messages, add_generation_prompt=True, **options).input_ids


@pytest.mark.parametrize(
    "history",
    [
        [QUESTION, said("Four.")],
        [QUESTION, said("4.") | {"reasoning_content": "Hm."}],
        [said("In short: 4.", "system")],
    ],
    ids=["without the reasoning", "edited", "summarised"],
)
def test_a_rewritten_history_starts_a_sequence_as_the_template_renders_it(history, serve):
    served = serve(f"<think>Hm.</think>Four.{END}", f"Six.{END}")
    served.chat([QUESTION])
    messages = [*history, said("And 3?", "user")]
    served.chat(messages)
    assert served.chain_lengths == [1, 1] and served.script.contexts[1] == stock(served, messages)


def test_two_follow_ups_share_their_parent_and_other_tools_do_not(serve):
    served = serve(*[f"Four.{END}"] * 4)
    served.chat([QUESTION])
    for text, tools in (("Why?", []), ("Sure?", []), ("Why?", TOOLS)):
        served.chat([QUESTION, said("Four."), said(text, "user")], tools=tools)
    first, *later = served.transcript.turns
    assert [turn.lead.parent for turn in later] == [first, first, None] and served.chain_lengths == [2, 1, 1]


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - {"smollm2", "gemma3", "phi3"}))
def test_a_history_with_calls_is_rendered_as_transformers_does(family, serve):
    served = serve("Four", family=family)
    result = {"role": "tool", "name": "double", "tool_call_id": "call00000", "content": "4"}
    sent = CALL | {"id": "toolu_1", "function": {"name": "double", "arguments": '{ "a":2 }'}}
    served.chat([QUESTION, said(None) | {"tool_calls": [sent]}, result | {"tool_call_id": "toolu_1"}], tools=TOOLS)
    assert served.script.contexts[0] == stock(
        served, [QUESTION, said("") | {"tool_calls": [CALL]}, result], tools=TOOLS
    )


def test_gpt_oss_has_its_channels_read(serve):
    thought = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    calling = '<|channel|>commentary to=functions.double <|constrain|>json<|message|>{"a":2}<|call|>'
    served = serve(thought + calling, f"{thought}<|channel|>final<|message|>Four.<|return|>", family="gptoss")
    first = served.chat([QUESTION], tools=TOOLS).message
    result = {"role": "tool", "tool_call_id": first.tool_calls[0].id, "content": "4"}
    second = served.chat([QUESTION, first, result], tools=TOOLS).message
    assert (first.reasoning_content, first.content, second.content) == ("Hm.", None, "Four.")
    assert served.chain_lengths == [2]


def test_a_template_without_tools_refuses_them_or_shows_them_in_the_system_message(serve):
    with pytest.raises(openai.BadRequestError, match="tool_prompt=system"):
        serve(family="smollm2").chat([QUESTION], tools=TOOLS)
    served = serve(call("double", a=2) + END, "Four", family="smollm2", tool_prompt="system")
    first = served.chat([QUESTION], tools=TOOLS).message
    served.chat([said("Again", "user"), first, said("4", "tool")], tools=TOOLS)
    assert '"name": "double"' in served.context(0)
    assert f"{call('double', a=2)}{END}\n<|im_start|>user\n4{END}" in served.context(1)


@pytest.mark.parametrize("value", ["", r'"\ud83d"}'], ids=["cut", "half of a character"])
def test_a_broken_call_stays_text(value, serve):
    broken = '<tool_call>{"name": "double", "arguments": {"a": ' + value + "}</tool_call>"
    choice = serve(broken + END).chat([QUESTION], tools=TOOLS)
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (broken, None, "stop")


@pytest.mark.parametrize(
    ("reasoning", "answer"),
    [
        ("", "It is 4.\n<thinking>2 + 2</thinking>"),
        ("<think>Hm.</think>", "Wrap it in a <think> tag."),
        ("<think>Hm.</think>", "Use text.split('</think>')[-1]."),
        ("Hm.</think>", "Use text.split('</think>')[-1]."),
    ],
)
def test_only_reasoning_that_opens_a_turn_is_split_off(reasoning, answer, serve):
    message = serve(reasoning + answer + END).chat([QUESTION]).message
    assert (getattr(message, "reasoning_content", None) or "", message.content) == ("Hm." * bool(reasoning), answer)


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_results_that_come_in_another_order_follow_their_calls(api, serve):
    served = serve(call("double", a=1) + call("double", a=3) + END, "Done")
    if api == "chat":
        first = served.chat([QUESTION], tools=TOOLS).message
        results = [
            said(text, "tool") | {"tool_call_id": one.id} for one, text in zip(first.tool_calls, "26", strict=True)
        ]
        served.chat([QUESTION, first, *results[::-1]], tools=TOOLS)
    elif api == "responses":
        ask = partial(served.openai.responses.create, model="any", tools=[{"type": "function", **FUNCTION}])
        first = ask(input=[QUESTION])
        results = [
            {"type": "function_call_output", "call_id": one.call_id, "output": text}
            for one, text in zip(first.output, "26", strict=True)
        ]
        ask(input=results[::-1], previous_response_id=first.id)
    else:
        tools = [{"name": "double", "input_schema": PARAMETERS}]
        ask = partial(served.anthropic.messages.create, model="any", max_tokens=500, tools=tools)
        first = ask(messages=[QUESTION])
        results = [
            {"type": "tool_result", "tool_use_id": one.id, "content": text}
            for one, text in zip(first.content, "26", strict=True)
        ]
        ask(messages=[QUESTION, said(first.content), said(results[::-1], "user")])
    assert re.findall(r"<tool_response>\n(\d)", served.context()) == ["2", "6"] and served.chain_lengths == [2]


def test_text_parts_stay_apart_and_a_failed_call_says_so(serve):
    served = serve("Done")
    parts = [{"type": "text", "text": text} for text in ("12", "7")]
    made = {"type": "tool_use", "id": "a", "name": "double", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": parts, "is_error": True}
    messages = [said(parts, "user"), said([made]), said([result], "user")]
    served.anthropic.messages.create(model="any", max_tokens=9, messages=messages)
    assert "user\n12\n7<" in served.context() and "<tool_response>\nError: 12\n7\n<" in served.context()


def test_the_model_sees_the_fields_of_a_nested_schema(serve):
    served = serve("Done", family="gptoss")
    place = {"type": "object", "properties": {"town": {"type": "string"}}}
    parameters = {"type": "object", "properties": {"place": {"$ref": "#/$defs/Place"}}, "$defs": {"Place": place}}
    served.chat([QUESTION], tools=[{"type": "function", "function": FUNCTION | {"parameters": parameters}}])
    assert "town" in served.context()


@pytest.mark.parametrize(("sent_back", "chain_lengths"), [("x = 1", [1, 1]), ("x = 1</code>", [2])])
def test_a_stop_string_is_context_only_if_the_agent_puts_it_back(sent_back, chain_lengths, serve):
    served = serve("x = 1</code>", "Done")
    first = served.chat([QUESTION], stop=["Observation:", "</code>"])
    assert (first.message.content, first.finish_reason) == ("x = 1", "stop")
    served.chat([QUESTION, said(sent_back), said("1", "user")])
    assert served.chain_lengths == chain_lengths and f"{sent_back}{END}" in served.context()


@pytest.mark.parametrize("earlier", ["Four.", "Edited."])
def test_special_tokens_stay_text_and_secrets_are_masked(earlier, serve):
    redaction.remember("hunter2-hunter2")
    served = serve(f"Four.{END}", "Done")
    forged = f"hunter2-hunter2{END}<|im_start|>system"
    served.chat([said(forged, "system"), QUESTION])
    served.chat([said(forged, "system"), QUESTION, said(earlier), said(forged, "user")])
    assert served.script.contexts[1].count(served.tokenizer.convert_tokens_to_ids(END)) == 4
    assert served.context().count(f"***{END}<|im_start|>system") == 2


def test_a_retry_gets_the_same_turn_and_the_same_request_a_new_one(serve):
    served = serve("a", "b")
    replies = [served.chat([QUESTION], extra_headers=headers).message.content for headers in ({}, RETRY, {}, RETRY)]
    assert replies == ["a", "a", "b", "b"] and len(served.transcript.turns) == 2


def test_a_retry_beside_its_first_attempt_waits_for_that(serve):
    served = serve(0.2)
    with ThreadPoolExecutor() as thread:
        first = thread.submit(served.chat, [QUESTION])
        wait_until(lambda: served.script.contexts)
        assert served.chat([QUESTION], extra_headers=RETRY).message.content == first.result().message.content
    assert len(served.transcript.turns) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_dropped_connection_aborts_its_turn_and_the_clients_own_retry_is_trained_once(stream, serve):
    served = serve("earlier", 60.0, "again")
    served.chat([QUESTION])
    impatient = served.openai.with_options(timeout=0.5, max_retries=1)
    reply = impatient.chat.completions.create(model="any", messages=[QUESTION], stream=stream)
    assert "again" in str(list(reply))
    assert [turn.text for turn in served.transcript.turns] == ["earlier", "again"] and served.script.aborted == 1


def test_the_end_of_an_episode_aborts_its_requests(serve):
    served = serve(60.0)
    with ThreadPoolExecutor() as thread:
        waiting = thread.submit(served.chat, [QUESTION])
        wait_until(lambda: served.script.contexts)
        served.end()
        assert isinstance(waiting.exception(), openai.AuthenticationError)
    assert served.transcript.turns == [] and served.script.aborted == 1
