"""Anthropic's `/v1/messages`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import PositiveInt

from verl_lite.data.records import preview
from verl_lite.endpoint.exchange import (
    CONTEXT_IS_FULL,
    ApiError,
    ChatRequest,
    ContentPart,
    Event,
    Messages,
    Reply,
    Wire,
    text_of,
    tool_schema,
    unsupported,
)

HARMLESS = frozenset({"model", "metadata", "service_tier", "cache_control"})
ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 413: "request_too_large", 500: "api_error"}
# A coding agent opens its system prompt with such a block. It changes with each request, and is not for the model.
BILLING_LINE = "x-anthropic-billing-header"
# Clients keep a thinking block only if it has a signature. Ours are never checked.
SIGNATURE = "unsigned"


class _Tool(Wire):
    type: str | None = None
    name: str
    description: str | None = None
    input_schema: dict[str, Any] | None = None


class _Block(ContentPart):
    """Which fields a block has depends on its type."""

    thinking: str = ""
    id: str | None = None
    name: str = ""
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[ContentPart] | None = None
    is_error: bool | None = None


class _Message(Wire):
    role: Literal["system", "user", "assistant"]
    content: str | list[_Block]


class _Request(Wire):
    messages: list[_Message]
    system: str | list[ContentPart] | None = None
    tools: list[_Tool] | None = None
    tool_choice: dict[str, Any] | None = None
    max_tokens: PositiveInt | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    output_config: dict[str, Any] | None = None


def read_request(body: bytes, max_pixels: int) -> ChatRequest:
    request = _Request.model_validate_json(body)
    if any(tool.type not in (None, "custom") for tool in request.tools or ()):
        raise unsupported("tools", "tools other than those with an input_schema")
    if (request.output_config or {}).get("format"):
        raise unsupported("output_config.format", "constrained output, which would not be the policy's own")
    if request.messages and request.messages[-1].role == "assistant":
        raise unsupported("messages", "a prefilled reply. End the conversation with a user's message")
    messages = Messages(max_pixels)
    system = _system_text(request.system)
    if system:
        messages.add("system", system)
    for message in request.messages:
        _add(message, messages)

    choice = (request.tool_choice or {}).get("type", "auto")
    ignored = request.ignored_fields(HARMLESS)
    if choice not in ("auto", "none"):
        ignored += ("tool_choice",)
    if (request.tool_choice or {}).get("disable_parallel_tool_use"):
        ignored += ("tool_choice.disable_parallel_tool_use",)
    return ChatRequest(
        messages=messages.all,
        tools=[tool_schema(tool.name, tool.description, tool.input_schema) for tool in request.tools or ()],
        max_tokens=request.max_tokens,
        stop=tuple(request.stop_sequences or ()),
        may_call=choice != "none",
        stream=bool(request.stream),
        ignored=ignored,
    )


def write_reply(reply: Reply) -> dict[str, Any]:
    blocks: list[dict[str, Any]] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": SIGNATURE})
    if reply.content or not reply.calls:
        blocks.append({"type": "text", "text": reply.content})
    blocks += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in reply.calls]
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": reply.model,
        "content": blocks,
        "stop_reason": _stop_reason(reply),
        "stop_sequence": reply.stop_string,
        "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
    }


def write_events(reply: Reply) -> Iterator[Event]:
    whole = write_reply(reply)
    begun: dict[str, Any] = whole | {"content": [], "stop_reason": None, "stop_sequence": None}
    begun["usage"] = whole["usage"] | {"output_tokens": 0}
    events: list[dict[str, Any]] = [{"type": "message_start", "message": begun}]
    arguments = {call.id: call.arguments_json for call in reply.calls}
    for index, block in enumerate(whole["content"]):
        empty, delta = _as_delta(block, arguments)
        events.append({"type": "content_block_start", "index": index, "content_block": empty})
        events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    events.append({"type": "message_delta", "delta": ending, "usage": whole["usage"]})
    events.append({"type": "message_stop"})
    for event in events:
        yield event["type"], event


def write_error(error: ApiError) -> dict[str, Any]:
    # Anthropic's errors have no code, so agents know a full context by these words.
    message = f"prompt is too long. {error}" if error.code == CONTEXT_IS_FULL else str(error)
    kind = ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def _system_text(system: str | list[ContentPart] | None) -> str:
    if not isinstance(system, list):
        return system or ""
    return "\n".join(text_of([part], "system") for part in system if not part.text.startswith(BILLING_LINE))


def _add(message: _Message, messages: Messages) -> None:
    blocks = [_Block(type="text", text=message.content)] if isinstance(message.content, str) else message.content
    known = ("text", "thinking", "tool_use") if message.role == "assistant" else ("text", "image", "tool_result")
    for block in blocks:
        if block.type not in known:
            raise unsupported("messages", f"a block of the type {preview(block.type)} from the {message.role}")
    parts = messages.parts([block for block in blocks if block.type in ("text", "image")], "messages")
    results = [block for block in blocks if block.type == "tool_result"]
    for block in results:
        result = messages.parts(block.content, "messages")
        if block.is_error and not (result and str(result[0]).startswith("Error")):
            result.insert(0, "Error: ")
        messages.add_result(block.tool_use_id, *result)
    if parts or not results:
        messages.add(message.role, *parts)
    for block in blocks:
        if block.type == "thinking":
            messages.add_reasoning(block.thinking)
        elif block.type == "tool_use":
            messages.add_call(block.id, block.name, block.input)


def _stop_reason(reply: Reply) -> str:
    if reply.calls:
        return "tool_use"
    if reply.stop_string:
        return "stop_sequence"
    return "max_tokens" if reply.ending == "length" else "end_turn"


def _as_delta(block: dict[str, Any], arguments: dict[str, str]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The block with nothing in it, and the delta that fills it."""
    kind = block["type"]
    if kind == "tool_use":
        return block | {"input": {}}, {"type": "input_json_delta", "partial_json": arguments[block["id"]]}
    return block | {kind: ""}, {"type": f"{kind}_delta", kind: block[kind]}
