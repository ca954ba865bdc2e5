"""OpenAI's `/v1/responses`."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import PositiveInt

from verl_lite.data.records import preview
from verl_lite.endpoint import chat_completions
from verl_lite.endpoint.exchange import (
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

HARMLESS = chat_completions.HARMLESS | {"include"}
ID_PREFIX = "resp_"
write_error = chat_completions.write_error


class _Tool(Wire):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Item(Wire):
    """Which fields an item has depends on its type."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None


class _Request(Wire):
    input: str | list[_Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    tools: list[_Tool] | None = None
    tool_choice: str | dict[str, Any] | None = None
    max_output_tokens: PositiveInt | None = None
    stream: bool | None = None
    text: dict[str, Any] | None = None
    background: bool | None = None
    conversation: Any = None


def read_request(body: bytes, max_pixels: int) -> ChatRequest:
    request = _Request.model_validate_json(body)
    _refuse_what_cannot_be_given(request)
    messages = Messages(max_pixels)
    for item in [_Item(role="user", content=request.input)] if isinstance(request.input, str) else request.input:
        _add(item, messages)
    ignored = request.ignored_fields(HARMLESS)
    if request.tool_choice not in (None, "auto", "none"):
        ignored += ("tool_choice",)
    return ChatRequest(
        messages=messages.all,
        tools=[tool_schema(tool.name, tool.description, tool.parameters) for tool in request.tools or ()],
        max_tokens=request.max_output_tokens,
        may_call=request.tool_choice != "none",
        stream=bool(request.stream),
        ignored=ignored,
        instructions=request.instructions,
        previous_reply=(request.previous_response_id or "").removeprefix(ID_PREFIX) or None,
    )


def write_reply(reply: Reply) -> dict[str, Any]:
    is_cut = reply.ending == "length" and not reply.calls
    return {
        "id": ID_PREFIX + reply.id,
        "object": "response",
        "created_at": reply.created,
        "model": reply.model,
        "status": "incomplete" if is_cut else "completed",
        "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
        "error": None,
        "output": _items(reply),
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": reply.input_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.input_tokens + reply.output_tokens,
        },
    }


def write_events(reply: Reply) -> Iterator[Event]:
    whole = write_reply(reply)
    begun: dict[str, Any] = whole | {"status": "in_progress", "incomplete_details": None, "output": [], "usage": None}
    events: list[tuple[str, dict[str, Any]]] = [("created", {"response": begun})]
    for index, item in enumerate(whole["output"]):
        events += [(name, fields | {"output_index": index}) for name, fields in _events_of(item)]
    events.append((whole["status"], {"response": whole}))
    for number, (name, fields) in enumerate(events):
        yield f"response.{name}", {"type": f"response.{name}", "sequence_number": number, **fields}


def _refuse_what_cannot_be_given(request: _Request) -> None:
    if any(tool.type != "function" or not tool.name for tool in request.tools or ()):
        raise unsupported("tools", "tools other than functions")
    if (request.text or {}).get("format") not in (None, {"type": "text"}):
        raise unsupported("text.format", "constrained output, which would not be the policy's own")
    if request.background:
        raise unsupported("background", "background responses")
    if request.conversation:
        raise unsupported("conversation", "stored conversations. Use previous_response_id")


def _add(item: _Item, messages: Messages) -> None:
    kind = item.type or "message"
    if kind == "function_call_output":
        messages.add_result(item.call_id, *messages.parts(item.output, "input"))
    elif kind == "message" and item.role is None:
        raise ApiError("A message of the input has no role.", param="input")
    elif kind == "message" and item.role != "assistant":
        messages.add(str(item.role), *messages.parts(item.content, "input"))
    elif kind in ("reasoning", "message", "function_call"):
        _add_to_the_assistants_turn(kind, item, messages)
    else:
        raise unsupported("input", f"items of the type {preview(kind)}")


def _add_to_the_assistants_turn(kind: str, item: _Item, messages: Messages) -> None:
    """One turn is several items in a row: its reasoning, its text and its calls."""
    last = messages.all[-1] if messages.all else {"role": None}
    has_begun = last["role"] == "assistant"
    if not has_begun or (kind != "function_call" and (last["content"] or "tool_calls" in last)):
        messages.add("assistant", "")
    if kind == "reasoning":
        messages.add_reasoning(text_of(item.content or item.summary, "input"))
    elif kind == "message":
        messages.all[-1]["content"] = text_of(item.content, "input")
    else:
        messages.add_call(item.call_id, item.name or "", item.arguments)


def _items(reply: Reply) -> list[dict[str, Any]]:
    items: list[dict[str, Any]] = []
    if reply.reasoning:
        content = [{"type": "reasoning_text", "text": reply.reasoning}]
        items.append({"type": "reasoning", "id": f"rs_{reply.id}", "summary": [], "content": content})
    if reply.content or not reply.calls:
        text = {"type": "output_text", "text": reply.content, "annotations": []}
        message = {"type": "message", "id": f"msg_{reply.id}", "role": "assistant", "status": "completed"}
        items.append(message | {"content": [text]})
    for call in reply.calls:
        head = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "status": "completed"}
        items.append(head | {"name": call.name, "arguments": call.arguments_json})
    return items


def _events_of(item: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    place = {"item_id": item["id"]}
    if item["type"] == "function_call":
        yield "output_item.added", {"item": item | {"arguments": "", "status": "in_progress"}}
        yield "function_call_arguments.delta", place | {"delta": item["arguments"]}
        yield "function_call_arguments.done", place | {"name": item["name"], "arguments": item["arguments"]}
    else:
        (part,) = item["content"]
        place["content_index"] = 0
        yield "output_item.added", {"item": item | {"content": []}}
        yield "content_part.added", place | {"part": part | {"text": ""}}
        yield f"{part['type']}.delta", place | {"delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", place | {"text": part["text"], "logprobs": []}
        yield "content_part.done", place | {"part": part}
    yield "output_item.done", {"item": item}
