"""Each API, through its makers' own client: a turn with reasoning and a call, and then the call's result."""

import json

import pytest

from tests.agents.chat import END, call
from verl_lite.endpoint import server

PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A number."}}}
FUNCTION = {"name": "double", "description": "Doubles it.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
SYSTEM = {"role": "system", "content": "Be brief."}
QUESTION = {"role": "user", "content": "Twice 2?"}
# The pieces are tokenized apart, so tokenizing their text again would give other tokens.
FIRST = ["<think>\nHm.\n</think>\n", "\nI will ask.\n", call("double", a=2), END]
SECOND = f"It is 4 é.{END}"


def with_chat_completions(served, stream):
    def ask(messages):
        if not stream:
            return served.chat(messages, tools=TOOLS)
        with served.openai.chat.completions.stream(model="any", messages=messages, tools=TOOLS) as events:
            return events.get_final_completion().choices[0]

    first = ask([SYSTEM, QUESTION])
    (made,) = first.message.tool_calls
    assert first.finish_reason == "tool_calls"
    second = ask([SYSTEM, QUESTION, first.message, {"role": "tool", "tool_call_id": made.id, "content": "4"}])
    assert second.finish_reason == "stop"
    called = (made.function.name, json.loads(made.function.arguments))
    return first.message.reasoning_content, first.message.content, called, second.message.content


def with_responses(served, stream, by_id=False):
    def ask(items, **more):
        options = {"model": "any", "instructions": "Be brief.", "tools": [{"type": "function", **FUNCTION}], **more}
        if not stream:
            return served.openai.responses.create(input=items, **options)
        with served.openai.responses.stream(input=items, **options) as events:
            deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
            assert deltas == [events.get_final_response().output_text]
            return events.get_final_response()

    first = ask("Twice 2?")
    reasoning, _, made = first.output
    result = {"type": "function_call_output", "call_id": made.call_id, "output": "4"}
    second = ask([result], previous_response_id=first.id) if by_id else ask([QUESTION, *first.output, result])
    return reasoning.content[0].text, first.output_text, (made.name, json.loads(made.arguments)), second.output_text


def with_stored_responses(served, stream):
    return with_responses(served, stream, by_id=True)


def with_messages(served, stream):
    tool = {"name": "double", "description": "Doubles it.", "input_schema": PARAMETERS}

    def ask(messages):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={len(messages)}"}
        system = [billing, {"type": "text", "text": "Be brief."}]
        options = {"model": "any", "max_tokens": 999, "system": system, "tools": [tool], "messages": messages}
        if not stream:
            return served.anthropic.messages.create(**options)
        with served.anthropic.messages.stream(**options) as events:
            return events.get_final_message()

    first = ask([QUESTION])
    thinking, text, made = first.content
    assert first.stop_reason == "tool_use" and first.usage.input_tokens == len(served.script.contexts[0])
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": made.id, "content": "4"}]}
    second = ask([QUESTION, {"role": "assistant", "content": first.content}, result])
    assert second.stop_reason == "end_turn"
    return thinking.thinking, text.text, (made.name, made.input), second.content[0].text


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("agent", [with_chat_completions, with_responses, with_stored_responses, with_messages])
def test_two_turns_are_one_sequence_of_the_sampled_tokens(agent, stream, serve):
    served = serve(FIRST, SECOND)
    assert agent(served, stream) == ("Hm.", "I will ask.", ("double", {"a": 2}), "It is 4 é.")
    assert served.chain_lengths == [2] and served.ignored == []

    tokenizer = served.tokenizer
    prompt = tokenizer.apply_chat_template([SYSTEM, QUESTION], tools=TOOLS, add_generation_prompt=True).input_ids
    sampled = served.transcript.turns[0].completion.tokens.tolist()
    assert sampled != tokenizer("".join(FIRST), add_special_tokens=False).input_ids
    between = "\n<|im_start|>user\n<tool_response>\n4\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
    assert served.script.contexts == [prompt, prompt + sampled + tokenizer(between, add_special_tokens=False).input_ids]


def test_a_slow_turn_is_streamed_after_keep_alives(serve, monkeypatch):
    monkeypatch.setattr(server, "KEEP_ALIVE_S", 0.02)
    served = serve(0.1)
    completions = served.openai.chat.completions.with_streaming_response
    with completions.create(model="any", messages=[QUESTION], stream=True) as response:
        lines = [line for line in response.iter_lines() if line]
    assert lines[0] == ": keep-alive" and "waited" in lines[-3] and lines[-1] == "data: [DONE]"


def test_max_tokens_is_each_apis_own_ending(serve):
    served = serve(*["one two three"] * 3)
    assert served.chat([QUESTION], max_tokens=3).finish_reason == "length"
    assert served.openai.responses.create(model="any", input="Hi", max_output_tokens=3).status == "incomplete"
    message = served.anthropic.messages.create(model="any", messages=[QUESTION], max_tokens=3)
    assert (message.stop_reason, message.usage.output_tokens, message.content[0].text) == ("max_tokens", 3, "one ")


def test_the_model_is_listed_and_tokens_are_counted(serve):
    served = serve("Hi")
    assert [model.id for model in served.openai.models.list()] == ["policy"]
    counted = served.anthropic.messages.count_tokens(model="any", messages=[QUESTION]).input_tokens
    served.chat([QUESTION], temperature=0, tool_choice="required")
    assert counted == len(served.script.contexts[0]) and served.ignored == ["temperature", "tool_choice"]
