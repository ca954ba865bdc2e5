"""The HTTP side of the endpoint: keys, routes, refusals and streams. It runs on the episodes' event loop."""

import asyncio
import json
import secrets
import socket
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from aiohttp import web
from pydantic import ValidationError

from verl_lite.endpoint import anthropic_messages, chat_completions, responses
from verl_lite.endpoint.exchange import TOO_LARGE, Api, ApiError, ChatRequest, Event
from verl_lite.endpoint.transcript import Transcript
from verl_lite.endpoint.turns import Turn
from verl_lite.utils.open_files import allow_more_open_files

LARGEST_BODY_BYTES = 32 << 20
KEEP_ALIVE_S = 5.0
WAITING_CONNECTIONS = 4096
ROUTES: dict[str, Api] = {"chat/completions": chat_completions, "responses": responses, "messages": anthropic_messages}
# Anthropic's client adds a /v1 of its own to the base URL.
PREFIXES = ("/v1", "/v1/v1")
# OpenAI's and Anthropic's clients say here how often they have sent this request before.
RETRY_HEADER = "x-stainless-retry-count"
Parsed = TypeVar("Parsed")


class Endpoint:
    """Each episode gets a key of its own, by which its requests find its `Transcript`.

    The port is bound at once, so that `base_url` is known, and is served from `start` on. Routes lie under `root`.
    """

    def __init__(self, address: str, model: str, max_pixels: int, root: str = "") -> None:
        self._max_pixels = max_pixels
        self._root = root
        allow_more_open_files()
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._listener = socket.create_server((address, 0), family=family, backlog=WAITING_CONNECTIONS)
        host = f"[{address}]" if ":" in address else address
        self.base_url = f"http://{host}:{self._listener.getsockname()[1]}{root}/v1"
        self.model = model
        self._transcripts: dict[str, Transcript] = {}
        self._runner: web.AppRunner | None = None

    async def start(self) -> None:
        application = web.Application(client_max_size=LARGEST_BODY_BYTES)
        for prefix in (self._root + one for one in PREFIXES):
            for route, api in ROUTES.items():
                application.router.add_post(f"{prefix}/{route}", partial(self._respond, api))
            application.router.add_post(f"{prefix}/messages/count_tokens", self._count_tokens)
            application.router.add_get(f"{prefix}/models", self._list_models)
        application.router.add_route("*", "/{path:.*}", self._refuse_route)
        # A handler is cancelled when its client goes away, and that aborts its request in the engine.
        self._runner = web.AppRunner(application, handler_cancellation=True, access_log=None, shutdown_timeout=0.1)
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=WAITING_CONNECTIONS).start()

    async def stop(self) -> None:
        if self._runner:
            await self._runner.cleanup()
        self._listener.close()

    @contextmanager
    def serving(self, transcript: Transcript) -> Iterator[str]:
        """Gives a key that lives as long as this block."""
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._transcripts[key] = transcript
        try:
            yield key
        finally:
            del self._transcripts[key]
            transcript.close()

    async def _respond(self, api: Api, http: web.Request) -> web.StreamResponse:
        transcript = None
        try:
            transcript = await self._transcript_for(http)
            request = await _read(api, http, self._max_pixels)
            is_retry = http.headers.get(RETRY_HEADER, "0") != "0"
            answering = asyncio.create_task(transcript.answer(request, is_retry))
            try:
                if request.stream:
                    return await _stream(api, http, transcript, answering)
                turn = await answering
            finally:
                answering.cancel()
        except ApiError as error:
            if transcript:
                transcript.note_refusal(error)
            return _refusal(api, error)
        transcript.note_delivery(turn)
        return web.json_response(api.write_reply(turn.reply))

    async def _count_tokens(self, http: web.Request) -> web.Response:
        try:
            transcript = await self._transcript_for(http)
            tokens = transcript.count_tokens(await _read(anthropic_messages, http, self._max_pixels))
        except ApiError as error:
            return _refusal(anthropic_messages, error)
        return web.json_response({"input_tokens": tokens})

    async def _list_models(self, http: web.Request) -> web.Response:
        """The answer has the fields of both APIs."""
        try:
            await self._transcript_for(http)
        except ApiError as error:
            return _refusal(_api_of(http), error)
        name = self.model
        model = {"id": name, "object": "model", "created": 0, "owned_by": "verl_lite"}
        model |= {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        return web.json_response({"object": "list", "data": [model], "has_more": False})

    async def _refuse_route(self, http: web.Request) -> web.Response:
        served = ", ".join(f"POST /v1/{route}" for route in ROUTES)
        error = ApiError(f"There is no such route. This endpoint serves {served}.", status=404, code="unknown_url")
        return _refusal(_api_of(http), error)

    async def _transcript_for(self, http: web.Request) -> Transcript:
        bearer = http.headers.get("Authorization", "").rpartition(" ")[2]
        for key in (bearer, http.headers.get("x-api-key", "")):
            if key in self._transcripts:
                return self._transcripts[key]
        message = "This is not the key of an episode that is under way. Use the api_key that the agent was given."
        raise ApiError(message, status=401, code="invalid_api_key")


async def _read(api: Api, http: web.Request, max_pixels: int) -> ChatRequest:
    return await read_body(http, lambda body: api.read_request(body, max_pixels))


async def read_body(http: web.Request, parse: Callable[[bytes], Parsed]) -> Parsed:
    too_large = ApiError(f"A request can have at most {LARGEST_BODY_BYTES >> 20} MiB.", status=413, code=TOO_LARGE)
    if (http.content_length or 0) > LARGEST_BODY_BYTES:
        raise too_large
    try:
        return parse(await http.read())
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except web.RequestPayloadError:
        raise ApiError("The request's body cannot be decoded.") from None
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"])) or None
        raise ApiError(f"{param or 'The request'}: {first['msg']}.", param=param) from None


async def _stream(
    api: Api, http: web.Request, transcript: Transcript, answering: "asyncio.Task[Turn]"
) -> web.StreamResponse:
    """Keep-alives, and then the whole turn. A refusal comes at once, so it still gets its own status."""
    await asyncio.wait([answering], timeout=KEEP_ALIVE_S)
    if answering.done():
        answering.result()
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "Cache-Control": "no-cache"})
    try:
        await response.prepare(http)
        while not answering.done():
            await response.write(b": keep-alive\n\n")
            await asyncio.wait([answering], timeout=KEEP_ALIVE_S)
        error = answering.exception()
        if isinstance(error, ApiError):
            transcript.note_refusal(error)
            await response.write(_encoded([("error", api.write_error(error))]))
        else:
            transcript.note_delivery(answering.result())
            await response.write(_encoded(api.write_events(answering.result().reply)))
    except ConnectionError:
        pass  # The client has gone, and nobody is left to tell.
    return response


def _encoded(events: Iterable[Event]) -> bytes:
    lines = []
    for name, data in events:
        if name:
            lines.append(f"event: {name}\n")
        lines.append(f"data: {data if isinstance(data, str) else json.dumps(data)}\n\n")
    return "".join(lines).encode()


def _api_of(http: web.Request) -> Api:
    return anthropic_messages if "anthropic-version" in http.headers else chat_completions


def _refusal(api: Api, error: ApiError) -> web.Response:
    body: dict[str, Any] = api.write_error(error)
    return web.json_response(body, status=error.status, headers={"x-should-retry": "false"})
