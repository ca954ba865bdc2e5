"""A server on the protocol's own library. With the descriptor of a socket as its argument, it serves HTTP there."""

import os
import sys

import uvicorn

try:
    from mcp.server.mcpserver import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer  # This is its name before version 2.

server = MCPServer("sums", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> str:
    """Add two integers."""
    return f"{a + b} {os.environ.get('SUMS_API_KEY', '')}".strip()


@server.tool()
def search(words: str) -> str:
    """Fail."""
    raise ConnectionError("down")


@server.tool()
def crash() -> str:
    """End the server."""
    os._exit(1)


if __name__ == "__main__":
    if sys.argv[1:]:
        uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
    else:
        server.run()
