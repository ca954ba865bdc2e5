"""A request and its reply in one form, whichever API they came through."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from pydantic import BaseModel, ConfigDict

from verl_lite.data.messages import Part, content_of
from verl_lite.data.picture_sources import PART_TYPES, embedded_picture
from verl_lite.data.records import BadRow, check_nesting, preview
from verl_lite.tools.calls import Message, Schema
from verl_lite.tools.schemas import SchemaError, with_references_inlined
from verl_lite.utils.pictures import BadPicture, Picture

CONTEXT_IS_FULL = "context_length_exceeded"
NO_TURNS_LEFT = "max_turns_exceeded"
TOO_LARGE = "request_too_large"
MOST_STOP_STRINGS = 64
LONGEST_STOP_STRING = 1024
# The name of a server-sent event, if it has one, and its data.
Event = tuple[str | None, dict[str, Any] | str]


class ApiError(Exception):
    """A refusal. `code` and `param` are as in OpenAI's errors."""

    def __init__(self, message: str, status: int = 400, code: str | None = None, param: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(f"This endpoint does not support {what}.", code="unsupported_parameter", param=param)


@dataclass(frozen=True)
class ChatRequest:
    """`messages` come from `Messages`, so two requests that mean the same are equal.

    `ignored` names the fields that the request set and that have no effect. `instructions` and `previous_reply` are
    the Responses API's: a system message for this request alone, and the id of a reply whose conversation goes on.
    """

    messages: list[Message]
    tools: list[Schema]
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    may_call: bool = True
    stream: bool = False
    ignored: tuple[str, ...] = ()
    instructions: str | None = None
    previous_reply: str | None = None

    def __post_init__(self) -> None:
        if len(self.stop) > MOST_STOP_STRINGS or not all(0 < len(one) <= LONGEST_STOP_STRING for one in self.stop):
            limits = f"at most {MOST_STOP_STRINGS} stop strings, of 1 to {LONGEST_STOP_STRING:,} characters"
            raise ApiError(f"A request can have {limits}.", param="stop")


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]

    @property
    def arguments_json(self) -> str:
        return json.dumps(self.arguments, ensure_ascii=False)


@dataclass(frozen=True)
class Reply:
    """One turn of the model. `stop_string` is the one of the request's that ended it."""

    id: str
    model: str
    created: int
    reasoning: str
    content: str
    calls: list[Call]
    ending: Literal["stop", "length"]
    stop_string: str | None
    input_tokens: int
    output_tokens: int


class Api(Protocol):
    """Each module that speaks one API has these functions."""

    def read_request(self, body: bytes, max_pixels: int) -> ChatRequest: ...

    def write_reply(self, reply: Reply) -> dict[str, Any]: ...

    def write_events(self, reply: Reply) -> Iterator[Event]: ...

    def write_error(self, error: ApiError) -> dict[str, Any]: ...


class Wire(BaseModel):
    """A part of a request's JSON. Clients send many fields that mean nothing here, and those are kept aside."""

    model_config = ConfigDict(extra="allow")

    def ignored_fields(self, harmless: frozenset[str]) -> tuple[str, ...]:
        given = self.model_extra or {}
        return tuple(name for name, value in given.items() if value is not None and name not in harmless)


class ContentPart(Wire):
    """OpenAI's APIs give a picture in `image_url`, and Anthropic's in `source`."""

    type: str
    text: str = ""
    image_url: str | dict[str, Any] | None = None
    source: dict[str, Any] | None = None


def text_of(content: str | Sequence[ContentPart] | None, param: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "reasoning_text", "summary_text"):
            raise unsupported(param, f"content of the type {preview(part.type)} here")
    return "\n".join(part.text for part in content)


def _picture_of(part: ContentPart, max_pixels: int, param: str) -> Picture:
    url = part.image_url.get("url") if isinstance(part.image_url, dict) else part.image_url
    if part.source and part.source.get("type") == "base64":
        url = f"data:;base64,{part.source.get('data')}"
    if not (isinstance(url, str) and url.startswith("data:")):
        raise unsupported(param, "a picture by its URL or id. Send it in base64")
    try:
        return embedded_picture(url, max_pixels)
    except BadPicture as error:
        raise ApiError(f"A picture {error}.", code="invalid_image", param=param) from None


def tool_schema(name: str, description: str | None, parameters: dict[str, Any] | None) -> Schema:
    parameters = parameters or {"type": "object", "properties": {}}
    properties = parameters.get("properties", {})
    if not isinstance(properties, dict) or not all(isinstance(one, dict | bool) for one in properties.values()):
        raise ApiError(f"The properties of the tool {preview(name)} must be an object of schemas.", param="tools")
    _refuse_deep_nesting(parameters, "tools")
    try:
        parameters = with_references_inlined(parameters)
    except SchemaError as error:
        raise ApiError(f"The schema of the tool {name} {error}.", param="tools") from None
    return {"type": "function", "function": {"name": name, "description": description or "", "parameters": parameters}}


@dataclass
class Messages:
    """Builds a conversation in the form that chat templates read.

    Clients rewrite the ids of calls, the spelling of their arguments, and None for no text. So ids are left out,
    arguments are parsed, and a result names its tool. Templates pair results with calls by their order alone.
    """

    max_pixels: int = 0
    all: list[Message] = field(default_factory=list)
    # For each call's id, its place in its turn and its tool.
    _calls: dict[str, tuple[int, str]] = field(default_factory=dict)
    _answered_places: list[int] = field(default_factory=list)  # For each of the results with which `all` ends.

    def parts(self, content: str | Sequence[ContentPart] | None, param: str) -> list[Part]:
        if content is None or isinstance(content, str):
            return [content or ""]
        parts: list[Part] = []
        for part in content:
            if part.type in PART_TYPES:
                parts.append(_picture_of(part, self.max_pixels, param))
                continue
            if parts and isinstance(parts[-1], str):
                parts.append("\n")
            parts.append(text_of([part], param))
        return parts

    def add(self, role: str, *parts: Part) -> None:
        if role != "user" and not all(isinstance(part, str) for part in parts):
            raise unsupported("messages", f"a picture from the {role}")
        self.all.append({"role": "system" if role == "developer" else role, **content_of(parts)})
        self._answered_places.clear()

    def add_reasoning(self, reasoning: str | None) -> None:
        """For the last message, which is the assistant's."""
        if reasoning:
            self.all[-1]["reasoning_content"] = self.all[-1].get("reasoning_content", "") + reasoning

    def add_call(self, call_id: str | None, name: str, arguments: str | dict[str, Any] | None) -> None:
        """For the last message, which is the assistant's."""
        calls = self.all[-1].setdefault("tool_calls", [])
        self._calls[call_id or ""] = len(calls), name
        calls.append({"type": "function", "function": {"name": name, "arguments": _parsed(arguments, name)}})

    def add_result(self, call_id: str | None, *parts: Part) -> None:
        """With `previous_response_id` the call is in another request, and the transcript finds it by this id."""
        call_id = call_id or ""
        place, name = self._calls.get(call_id, (len(self._calls), None))
        tool = {"tool_call_id": call_id} if name is None else {"name": name}
        later_results = sum(other > place for other in self._answered_places)
        self.all.insert(len(self.all) - later_results, {"role": "tool", **content_of(parts), **tool})
        self._answered_places.append(place)


def message_of(reply: Reply, more_content: str = "") -> Message:
    """The reply as it comes back in the next request of a client that keeps it whole."""
    messages = Messages()
    messages.add("assistant", reply.content + more_content)
    messages.add_reasoning(reply.reasoning)
    for call in reply.calls:
        messages.add_call(call.id, call.name, call.arguments)
    return messages.all[0]


def _parsed(arguments: str | dict[str, Any] | None, tool: str) -> dict[str, Any]:
    try:
        value = json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments or {}
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise ApiError(f"The arguments of a call of {preview(tool)} are no JSON object: {preview(arguments)}.")
    _refuse_deep_nesting(value, "messages")
    return value


def _refuse_deep_nesting(value: dict[str, Any], param: str) -> None:
    try:
        check_nesting(value)
    except BadRow as error:
        raise ApiError(f"A value in {param} cannot be used: {error}.", param=param) from None
