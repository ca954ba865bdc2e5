"""The tools of MCP servers. This runs in a supervised process, which keeps one session with each server."""

import asyncio
import json
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from typing import Any

from verl_lite.supervisor.calls import UnusableProgramError
from verl_lite.tools.calls import Schema
from verl_lite.tools.functions import BadArgumentsError
from verl_lite.tools.mcp_config import McpEntry, McpServer
from verl_lite.tools.returns import BadReturnError, Returned

CONNECTING_S = 100


class ServerLostError(BadReturnError):
    """A server that has ended is no fault of the model's, so the model is not told."""


class McpError(Exception):
    """A tool has failed on arguments that fit its schema."""


class _Connection:
    """The library's contexts must be left by the task that entered them, so a task of its own holds them open."""

    def __init__(self, name: str, server: McpServer) -> None:
        self.name = name
        self._server = server
        self._holder: asyncio.Task[None] | None = None
        self._session: asyncio.Future[Any]

    async def session(self) -> Any:
        if self._holder is None or self._holder.done():
            self._session = asyncio.get_running_loop().create_future()
            self._holder = asyncio.create_task(self._hold(self._session))
        return await asyncio.shield(self._session)

    async def answers(self) -> bool:
        """A server that does not is dropped, and the next call connects again."""
        try:
            await asyncio.wait_for((await self.session()).send_ping(), 5)
        except Exception:
            if self._holder:
                self._holder.cancel()
            self._holder = None
            return False
        return True

    async def _hold(self, opened: "asyncio.Future[Any]") -> None:
        from mcp import ClientSession

        try:
            async with AsyncExitStack() as stack:
                reader, writer, *_ = await stack.enter_async_context(_transport(self._server))
                session = await stack.enter_async_context(ClientSession(reader, writer))
                await asyncio.wait_for(session.initialize(), CONNECTING_S)
                opened.set_result(session)
                await asyncio.Event().wait()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not opened.done():
                opened.set_exception(ServerLostError(f"the MCP server {self.name} does not answer: {error!r}"))


class McpTool:
    def __init__(self, connection: _Connection, listed: dict[str, Any], entry: McpEntry) -> None:
        self.name: str = listed["name"]
        self._connection = connection
        self._listed = listed
        self._entry = entry
        self.calls_per_second = entry.calls_per_second

    def schema(self) -> Schema:
        description = self._listed.get("description") or self.name
        function = {"name": self.name, "description": description, "parameters": self._listed["inputSchema"]}
        return {"type": "function", "function": function}

    async def __call__(self, arguments: dict[str, Any]) -> Returned:
        session = await self._connection.session()
        try:
            answer = await asyncio.wait_for(session.call_tool(self.name, arguments), self._entry.timeout_s)
        except Exception as error:
            if not await self._connection.answers():
                raise ServerLostError(f"the MCP server {self._connection.name} was lost: {error!r}") from None
            raise
        result = answer.model_dump(by_alias=True)
        pictures = [block for block in result["content"] if block["type"] == "image"]
        text = "\n".join(_text_of(block) for block in result["content"] if block["type"] != "image")
        if result.get("isError"):  # The protocol does not tell wrong arguments from a fault of the tool.
            raise McpError(text) if self._accepts(arguments) else BadArgumentsError(text)
        if pictures:
            return Returned([text, *({"type": "image", "url": f"data:;base64,{one['data']}"} for one in pictures)])
        return Returned(text or json.dumps(result.get("structuredContent") or "", ensure_ascii=False).strip('"'))

    def _accepts(self, arguments: dict[str, Any]) -> bool:
        from jsonschema.validators import validator_for

        schema = self._listed["inputSchema"]
        try:
            return validator_for(schema)(schema).is_valid(arguments)
        except Exception:  # A schema in another language's dialect, such as JavaScript's patterns, blames no argument.
            return True


def mcp_tools(entry: McpEntry) -> list[McpTool]:
    """Starts the servers, or connects to them, and asks each for its tools."""
    try:
        tools = asyncio.get_event_loop().run_until_complete(_list_tools(entry))
    except ServerLostError as error:
        raise UnusableProgramError(str(error)) from None
    names = [tool.name for tool in tools]
    missing = [name for name in entry.selected if name not in names]
    if missing or not tools:
        wanted = f"the tool {missing[0]}" if missing else "any tool"
        raise UnusableProgramError(f"no MCP server has {wanted}. They have: {', '.join(names) or 'none'}.")
    return [tool for tool in tools if tool.name in (entry.selected or names)]


async def _list_tools(entry: McpEntry) -> list[McpTool]:
    from mcp.types import PaginatedRequestParams

    tools = []
    for name, server in entry.servers.items():
        connection = _Connection(name, server)
        session = await connection.session()
        cursor = None
        while True:
            page = await session.list_tools(params=PaginatedRequestParams(cursor=cursor))
            listing = page.model_dump(by_alias=True)
            tools += [McpTool(connection, listed, entry) for listed in listing["tools"]]
            cursor = listing.get("nextCursor")
            if not cursor:
                break
    return tools


def _transport(server: McpServer) -> AbstractAsyncContextManager[Any]:
    from mcp.client import sse, stdio, streamable_http

    if server.command:
        program = stdio.StdioServerParameters(command=server.command, args=server.args, env=server.env, cwd=server.cwd)
        return stdio.stdio_client(program)
    headers = dict(server.headers)
    if server.auth_token:
        headers["Authorization"] = f"Bearer {server.auth_token}"
    if server.uses_sse:
        return sse.sse_client(server.url, headers=headers)
    client = streamable_http.create_mcp_http_client(headers=headers)
    return streamable_http.streamable_http_client(server.url, http_client=client)


def _text_of(block: dict[str, Any]) -> str:
    text = (block.get("resource") or block).get("text")
    if text is None and block["type"] == "resource_link":
        return str(block["uri"])
    if text is None:
        raise BadReturnError(
            f"it returned content of the type {block['type']}, but only text and pictures are supported"
        )
    return str(text)
