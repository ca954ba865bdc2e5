import pytest

from verl_lite.tools.calls import ToolCall
from verl_lite.tools.parsers import Parser

TYPES = {"a": {"type": "integer"}, "text": {"type": "string"}}
SCHEMAS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": TYPES}}}]
EXPECTED = ToolCall("f", {"a": 1, "text": "007"})
JSON = '{"a": 1, "text": "007"}'
DEEP = '{"name": "f", "arguments": {"a": ' + "[" * 600 + "]" * 600 + "}}"
CALLS = [
    ("hermes", r'<tool_call>{"function": {"name": "f", "arguments": "{\"a\": 1, \"text\": \"007\"}"}}</tool_call>'),
    ("hermes", f'<tool_call>\n{{"name": "f", "arguments": {JSON}}}\n</tool_call>'),
    ("hermes", r'<tool_call>{"name": "f", "arguments": "{\"a\": 1, \"text\": \"007\"}"}</tool_call>'),
    (
        "qwen3_coder",
        "<tool_call>\n<function=f>\n<parameter=a>\n1\n</parameter>\n<parameter=text>\n007\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
    (
        "glm",
        "<tool_call>f\n<arg_key>a</arg_key>\n<arg_value>1</arg_value><arg_key>text</arg_key><arg_value>007</arg_value>"
        "</tool_call>",
    ),
    ("llama3_json", f'{{"name": "f", "parameters": {JSON}}}'),
    ("llama3_json", f'<|python_tag|>{{"type": "function", "name": "f", "parameters": {JSON}}}'),
    ("gpt-oss", f" to=functions.f<|channel|>commentary json<|message|>{JSON}"),
    ("gpt-oss", f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{JSON}"),
]


def calls_in(format, text, opening=""):
    return Parser(format, opening).parse(text, SCHEMAS).calls


@pytest.mark.parametrize(("format", "call"), CALLS)
def test_a_call_counts_only_after_the_reasoning(format, call):
    assert calls_in(format, call) == [EXPECTED]
    if format == "gpt-oss":
        thought = "<|channel|>analysis<|message|>I could write to=functions.g here.<|end|><|start|>assistant"
        assert calls_in(format, thought + call) == [EXPECTED]
        assert calls_in(format, thought + "<|channel|>final<|message|>Done") == []
        return
    assert calls_in(format, f"<think>{call}</think>\n{call}") == [EXPECTED]
    assert calls_in(format, f"{call}</think>\n{call}", opening="assistant\n<think>\n") == [EXPECTED]
    for unfinished in (f"<think>{call}</think>No.", f"<think>{call}"):
        assert calls_in(format, unfinished) == []
    assert calls_in(format, call, opening="assistant\n<think>\n") == []


@pytest.mark.parametrize(("format", "call"), CALLS)
def test_a_call_that_breaks_off_is_an_error_and_never_an_exception(format, call):
    for end in range(len(call)):
        assert all(one.error for one in calls_in(format, call[:end])), call[:end]
    assert calls_in(format, call[:-1])[0].error


@pytest.mark.parametrize(
    "body", ["", "nonsense", "[1]", '{"name": 3}', '{"name": "f", "arguments": [1]}', "[" * 9999, DEEP]
)
def test_a_malformed_call_does_not_spoil_the_one_before_it(body):
    calls = calls_in("hermes", f"{CALLS[0][1]}<tool_call>{body}</tool_call>")
    assert calls[-1].error and (calls[:-1] == [EXPECTED] or len(body) > 9000)


def test_plain_text_has_no_call_and_the_content_keeps_all_else():
    assert calls_in("llama3_json", '{"name": "Ada", "age": 36}') == []
    assert Parser("hermes").parse(f"<think>a</think>b {CALLS[0][1]} c", SCHEMAS).content == "<think>a</think>b  c"


def test_a_tokenizers_own_response_template():
    fields = {
        "content": {"content": "text"},
        "tool_calls": {"open": "<<", "close": ">>", "content": "json", "repeats": True},
    }
    parser = Parser("tokenizer", "model:", {"start_anchor": "model:", "fields": fields})
    assert parser.parse(f'Well <<{{"name": "f", "arguments": {JSON}}}>>', SCHEMAS).calls == [EXPECTED]
    assert parser.parse("<<{>>", SCHEMAS).calls[0].error


@pytest.mark.parametrize("tag", ["<think>", "</think>"])
def test_reasoning_tags_inside_an_argument_are_text(tag):
    assert calls_in("hermes", "<think>a</think>" + CALLS[1][1].replace("007", tag))[0].arguments["text"] == tag
