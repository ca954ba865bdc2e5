"""How each family of models writes a call. A reader starts where its format's opening matched, and guesses nothing."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from verl_lite.tools.calls import ToolCall
from verl_lite.tools.schemas import Parameters, typed_value
from verl_lite.tools.syntax import JSON, Cursor, gemma_value, json_value, python_value, unique

NAME = re.compile(r"[\w.-]++")
TAGGED_NAME = re.compile(r"[^<>\s]++")
REST_OF_AN_OBJECT = re.compile(r'\}|,\s*+"[^"]{0,128}"\s?:')
CALL_KEYS = {"name", "arguments", "parameters", "type", "id", "index"}
# Its lengths are bounded, so that a search through any text is linear.
JSON_CALL = (
    r'\{\s{0,40}(?:"type"\s?:\s?"function",\s{0,40})?(?:"function"\s?:\s?\{\s{0,40})?'
    r'"name"\s?:\s?"(?P<name>[^"]{0,128})"[^{}]{0,128}?"(?:parameters|arguments)"\s?:'
)
HARMONY_HEADER = (
    r"to=(?:functions\.)?(?P<name>[\w.-]{1,128}+)(?:<\|channel\|>|<\|constrain\|>|[\w /]){0,80}+<\|message\|>"
)


@dataclass(frozen=True)
class Format:
    """`read` gets the parameters of each tool by its name. It returns no call where the opening was only prose.

    `sign` is markup that gives the format away in a prompt or a vocabulary. `stop` is a token that awaits the results.
    """

    opening: re.Pattern[str]
    read: Callable[[Cursor, dict[str, Parameters]], list[ToolCall]]
    sign: str
    stop: str | None = None


def _hermes(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>"""
    cursor.expect("<tool_call>")
    calls = _json_calls(cursor)
    while cursor.sees("{"):
        calls += _json_calls(cursor)
    cursor.expect("</tool_call>")
    return calls


def _granite(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """<|tool_call|>[{"name": "add", "arguments": {"a": 1}}]. Granite 3.1 writes <tool_call> as its marker."""
    if not cursor.takes("<|tool_call|>"):
        cursor.expect("<tool_call>")
    return _json_calls(cursor)


def _llama(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """{"name": "add", "parameters": {"a": 1}}. With no marker, and after prose, it must name a tool to be a call."""
    if not cursor.takes("<|python_tag|>"):
        head = re.compile(JSON_CALL).match(cursor.text, cursor.position)
        before = cursor.text[max(0, cursor.position - 16) : cursor.position].rstrip()
        follows_prose = before and not before.endswith((";", "</think>"))
        if follows_prose and head and head["name"] not in tools:
            return []
    calls = _json_calls(cursor)
    cursor.takes(";")
    return calls


def _mistral(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """[TOOL_CALLS]add[ARGS]{"a": 1}, or in the earlier models [TOOL_CALLS][{"name": "add", "arguments": {"a": 1}}]"""
    cursor.expect("[TOOL_CALLS]")
    if cursor.sees("["):
        return _json_calls(cursor)
    name = cursor.read(NAME, "the tool's name")
    if cursor.takes("[CALL_ID]"):
        cursor.read(NAME, "the call's id")
    cursor.expect("[ARGS]")
    return [_call(name, _whole_json(cursor))]


def _harmony(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """to=functions.add<|channel|>commentary json<|message|>{"a": 1}<|call|>"""
    header = cursor.match(re.compile(HARMONY_HEADER))
    assert header is not None
    arguments = {} if cursor.sees("<|call|>") else json_value(cursor)
    if not (cursor.is_at_end or cursor.takes("<|call|>") or cursor.takes("<|end|>")):
        raise ValueError("text follows its arguments")
    return [_call(header["name"], arguments)]


def _gemma(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """<|tool_call>call:add{a:1,unit:<|"|>cm<|"|>}<tool_call|>"""
    cursor.expect("<|tool_call>")
    cursor.expect("call:")
    name = cursor.read(NAME, "the tool's name")
    if not cursor.sees("{"):
        raise ValueError("{ is missing")
    arguments = gemma_value(cursor)
    cursor.expect("<tool_call|>")
    return [_call(name, arguments)]


def _lfm2(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """<|tool_call_start|>[add(a=1), add(a=2)]<|tool_call_end|>"""
    cursor.expect("<|tool_call_start|>")
    cursor.expect("[")
    calls = cursor.items(_python_call, "]")
    cursor.expect("<|tool_call_end|>")
    if not calls:
        raise ValueError("the list is empty")
    return calls


def _olmo(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """<function_calls>add(a=1)</function_calls>, with a line for each call."""
    cursor.expect("<function_calls>")
    calls = [_python_call(cursor)]
    while not cursor.sees("<") and not cursor.is_at_end:
        calls.append(_python_call(cursor))
    cursor.expect("</function_calls>")
    return calls


def _qwen_coder(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """<tool_call><function=add><parameter=a>1</parameter></function></tool_call>. Models often omit <tool_call>."""
    is_in_a_block = cursor.takes("<tool_call>")
    calls = [_qwen_function(cursor, tools)]
    while cursor.sees("<function="):
        calls.append(_qwen_function(cursor, tools))
    if not cursor.takes("</tool_call>") and is_in_a_block:
        raise ValueError("</tool_call> is missing")
    return calls


def _qwen_function(cursor: Cursor, tools: dict[str, Parameters]) -> ToolCall:
    cursor.expect("<function=")
    name = cursor.read(TAGGED_NAME, "the tool's name")
    cursor.expect(">")
    texts = []
    while cursor.takes("<parameter="):
        key = cursor.read(TAGGED_NAME, "a parameter's name")
        cursor.expect(">")
        text = _tagged_text(cursor, "</parameter>", "<parameter=")
        texts.append((key, text.removeprefix("\n").removesuffix("\n")))
    if not cursor.sees("</tool_call>"):
        cursor.expect("</function>")
    return _typed_call(name, unique(texts), tools)


def _glm(cursor: Cursor, tools: dict[str, Parameters]) -> list[ToolCall]:
    """<tool_call>add<arg_key>a</arg_key><arg_value>1</arg_value></tool_call>"""
    cursor.expect("<tool_call>")
    name = cursor.read(NAME, "the tool's name")
    texts = []
    while cursor.takes("<arg_key>"):
        key = _tagged_text(cursor, "</arg_key>", "<").strip()
        cursor.expect("<arg_value>")
        texts.append((key, _tagged_text(cursor, "</arg_value>", "<arg_value>")))
    cursor.expect("</tool_call>")
    return [_typed_call(name, unique(texts), tools)]


def _tagged_text(cursor: Cursor, close: str, opening: str) -> str:
    """Text that holds the next value's opening has lost its own closing tag, and would swallow that value."""
    text = cursor.until(close)
    if opening in text:
        raise ValueError(f"{close} is missing")
    return text


def _typed_call(name: str, texts: dict[str, str], tools: dict[str, Parameters]) -> ToolCall:
    parameters = tools.get(name, {})
    return _call(name, {key: typed_value(text, parameters.get(key)) for key, text in texts.items()})


def _python_call(cursor: Cursor) -> ToolCall:
    name = cursor.read(NAME, "the tool's name")
    cursor.expect("(")
    return _call(name, unique(cursor.items(_keyword_argument, ")")))


def _keyword_argument(cursor: Cursor) -> tuple[str, Any]:
    name = cursor.read(NAME, "an argument's name")
    cursor.expect("=")
    return name, python_value(cursor)


def _json_calls(cursor: Cursor) -> list[ToolCall]:
    """One call, or a list of calls."""
    value = _whole_json(cursor)
    return [_json_call(one) for one in (value if isinstance(value, list) and value else [value])]


def _whole_json(cursor: Cursor) -> Any:
    """One closing brace too many ends an object early, and what follows must not pass for prose."""
    value = json_value(cursor)
    if Cursor(cursor.text, cursor.position).match(REST_OF_AN_OBJECT):
        raise ValueError("its braces do not match")
    return value


def _json_call(value: Any) -> ToolCall:
    """A key of no known meaning may be an argument that slipped out of its object, so it is not passed over."""
    if not isinstance(value, dict):
        return ToolCall.read(None)
    keys = [*value]
    if isinstance(value.get("function"), dict):
        keys.remove("function")
        value = value["function"]
        keys += value
    if not isinstance(value.get("name"), str):
        return ToolCall.read(None)
    if not CALL_KEYS.issuperset(keys) or {"arguments", "parameters"}.issubset(keys):
        return ToolCall(value["name"], error='A call has a "name", and all its arguments in one object, "arguments".')
    return _call(value["name"], value.get("arguments", value.get("parameters")))


def _call(name: str, arguments: Any) -> ToolCall:
    """Some models write the arguments as OpenAI's API does, as JSON inside a string."""
    if isinstance(arguments, str) and arguments.strip():
        try:
            arguments = JSON.decode(arguments)
        except ValueError:
            return ToolCall(name, error="The arguments must be a valid JSON object.")
    return ToolCall.read({"name": name, "arguments": arguments})


def _literal(token: str) -> re.Pattern[str]:
    return re.compile(re.escape(token))


# A format whose markup is a part of another's comes after it, since the first that fits a template is taken.
FORMATS = {
    "qwen3_coder": Format(re.compile("<tool_call>|<function="), _qwen_coder, "<function="),
    "glm": Format(_literal("<tool_call>"), _glm, "<arg_key>"),
    "hermes": Format(_literal("<tool_call>"), _hermes, "<tool_call>"),
    "granite": Format(re.compile(r"<\|tool_call\|>|<tool_call>"), _granite, "<|tool_call|>"),
    "mistral": Format(_literal("[TOOL_CALLS]"), _mistral, "[TOOL_CALLS]"),
    "olmo3": Format(_literal("<function_calls>"), _olmo, "<function_calls>"),
    "lfm2": Format(_literal("<|tool_call_start|>"), _lfm2, "<|tool_call_start|>"),
    "gemma4": Format(_literal("<|tool_call>"), _gemma, "<|tool_call>", stop="<|tool_response>"),
    "gpt-oss": Format(re.compile(HARMONY_HEADER), _harmony, "<|constrain|>", stop="<|call|>"),
    "llama3_json": Format(re.compile(rf"<\|python_tag\|>|{JSON_CALL}"), _llama, "<|python_tag|>"),
}
