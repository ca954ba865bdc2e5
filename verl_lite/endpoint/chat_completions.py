"""OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import PositiveInt

from verl_lite.endpoint.exchange import (
    ApiError,
    ChatRequest,
    ContentPart,
    Event,
    Messages,
    Reply,
    Wire,
    tool_schema,
    unsupported,
)

# These fields change nothing that an agent could notice.
HARMLESS = frozenset({"model", "user", "store", "metadata", "stream_options", "prompt_cache_key", "service_tier"})


class _Function(Wire):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    arguments: str | dict[str, Any] | None = None


class _Tool(Wire):
    type: str = "function"
    function: _Function | None = None


class _Call(Wire):
    id: str | None = None
    function: _Function


class _Message(Wire):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class _Request(Wire):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: str | list[str] | None = None
    stream: bool | None = None
    n: int | None = None
    logprobs: bool | None = None
    response_format: dict[str, Any] | None = None
    functions: list[Any] | None = None


def read_request(body: bytes, max_pixels: int) -> ChatRequest:
    request = _Request.model_validate_json(body)
    _refuse_what_cannot_be_given(request)
    messages = Messages(max_pixels)
    for message in request.messages:
        parts = messages.parts(message.content, "messages")
        if message.role == "tool":
            messages.add_result(message.tool_call_id, *parts)
            continue
        messages.add(message.role, *parts)
        if message.role == "assistant":
            messages.add_reasoning(message.reasoning_content or message.reasoning)
            for call in message.tool_calls or ():
                messages.add_call(call.id, call.function.name, call.function.arguments)

    tools = []
    for tool in request.tools or ():
        if tool.type != "function" or not tool.function:
            raise unsupported("tools", "tools other than functions")
        tools.append(tool_schema(tool.function.name, tool.function.description, tool.function.parameters))
    ignored = request.ignored_fields(HARMLESS)
    if request.tool_choice not in (None, "auto", "none"):
        ignored += ("tool_choice",)
    return ChatRequest(
        messages=messages.all,
        tools=tools,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=(request.stop,) if isinstance(request.stop, str) else tuple(request.stop or ()),
        may_call=request.tool_choice != "none",
        stream=bool(request.stream),
        ignored=ignored,
    )


def write_reply(reply: Reply) -> dict[str, Any]:
    choice = {"index": 0, "message": _message(reply), "finish_reason": _finish_reason(reply), "logprobs": None}
    return _head(reply, "chat.completion") | {"choices": [choice], "usage": _usage(reply)}


def write_events(reply: Reply) -> Iterator[Event]:
    head = _head(reply, "chat.completion.chunk")
    delta = _message(reply)
    for index, call in enumerate(delta.get("tool_calls", ())):
        call["index"] = index
    yield None, head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    last = {"index": 0, "delta": {}, "finish_reason": _finish_reason(reply)}
    yield None, head | {"choices": [last], "usage": _usage(reply)}
    yield None, "[DONE]"


def write_error(error: ApiError) -> dict[str, Any]:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _refuse_what_cannot_be_given(request: _Request) -> None:
    if request.n not in (None, 1):
        raise unsupported("n", "several choices in one request. Make a request for each")
    if request.logprobs:
        raise unsupported("logprobs", "logprobs")
    if request.response_format and request.response_format.get("type") != "text":
        raise unsupported("response_format", "constrained output, which would not be the policy's own")
    if request.functions:
        raise unsupported("functions", "functions. Use tools")


def _head(reply: Reply, kind: str) -> dict[str, Any]:
    return {"id": f"chatcmpl-{reply.id}", "object": kind, "created": reply.created, "model": reply.model}


def _message(reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments_json}}
            for call in reply.calls
        ]
    return message


def _finish_reason(reply: Reply) -> str:
    return "tool_calls" if reply.calls else reply.ending


def _usage(reply: Reply) -> dict[str, int]:
    return {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
    }
