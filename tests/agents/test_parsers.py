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
    ("granite", f'<|tool_call|>[{{"name": "f", "arguments": {JSON}}}]'),
    ("granite", f'<tool_call>[{{"arguments": {JSON}, "name": "f"}}]'),
    ("mistral", f'[TOOL_CALLS] [{{"name": "f", "arguments": {JSON}, "id": "abcdefghi"}}]'),
    ("mistral", f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{JSON}"),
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
    assert calls[-1].error and calls[:-1] == [EXPECTED]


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


def qwen(body):
    return calls_in("qwen3_coder", f"<tool_call>\n{body}\n</tool_call>")


def test_a_missing_closing_tag_never_swallows_or_drops_an_argument():
    first, second = "<parameter=text>\nx\n", "<parameter=a>\n1\n"
    for body in (f"{first}{second}</parameter>", f"{first}</parameter>{second}"):
        (call,) = qwen(f"<function=f>{body}</function>")
        assert "</parameter> is missing" in call.error


def test_two_functions_in_one_block_are_two_calls():
    body = "".join(f"<function=f><parameter=a>{a}</parameter></function>" for a in (1, 2))
    assert qwen(body) == [ToolCall("f", {"a": 1}), ToolCall("f", {"a": 2})]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": ["integer", "string"]}, "007", "007"),
        ({"type": ["integer", "string"]}, "7", 7),
        ({"anyOf": [{"type": "number"}, {"type": "string"}]}, "1.10", "1.10"),
        ({"type": ["boolean", "string"]}, "1", "1"),
        ({"type": "integer"}, "007", 7),
        ({"type": "integer"}, "seven", "seven"),
        ({"type": "number"}, "nan", "nan"),
        ({"type": "array"}, "['x', None]", ["x", None]),
        ({"enum": [1, 2]}, "2", 2),
        ({"$ref": "#/$defs/Point"}, '{"x": 1}', {"x": 1}),
        ({"anyOf": [{"$ref": "#/$defs/Point"}, {"type": "null"}]}, '{"x": 1}', {"x": 1}),
    ],
)
def test_text_between_tags_gets_its_type_from_the_schema(schema, text, value):
    parameters = {"properties": {"v": schema}, "$defs": {"Point": {"type": "object"}}}
    schemas = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    turns = {
        "qwen3_coder": f"<tool_call><function=f><parameter=v>\n{text}\n</parameter></function></tool_call>",
        "glm": f"<tool_call>f<arg_key>v</arg_key><arg_value>{text}</arg_value></tool_call>",
    }
    for format, turn in turns.items():
        assert repr(Parser(format).parse(turn, schemas).calls[0].arguments["v"]) == repr(value)


@pytest.mark.parametrize(
    ("format", "text", "arguments"),
    [
        ("hermes", '<tool_call>{"name": "f", "arguments": {"text": "</tool_call>"}}</tool_call>', "</tool_call>"),
        ("hermes", '<tool_call>{"name": "f", "arguments": ""}</tool_call>', None),
        ("hermes", '<tool_call>{"name": "f", "arguments": null}</tool_call>', None),
        ("llama3_json", 'I will look it up. {"name": "f", "parameters": {"text": "x"}} One moment.', "x"),
        ("llama3_json", '{"name": "f", "parameters": {"text": "<think>"}}', "<think>"),
    ],
)
def test_calls_that_are_unusual_but_clear(format, text, arguments):
    assert calls_in(format, text) == [ToolCall("f", {"text": arguments} if arguments else {})]


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "f", "argument": {"a": 1}}',
        '{"name": "f", "a": 1}',
        '{"name": "f", "arguments": {"a": 1}, "text": "x"}',
        '{"name": "f", "arguments": {"a": 1, "a": 2}}',
        '{"name": "f", "arguments": {"a": NaN}}',
    ],
)
def test_an_argument_in_the_wrong_place_is_not_dropped(body):
    assert calls_in("hermes", f"<tool_call>{body}</tool_call>")[0].error


def test_json_in_an_answer_is_no_call_unless_it_names_a_tool():
    assert calls_in("llama3_json", 'Use this config: {"name": "resnet", "parameters": {"depth": 50}}') == []
