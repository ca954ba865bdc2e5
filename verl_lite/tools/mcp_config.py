"""Reads the JSON file that names MCP servers, on the driver."""

import os
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from verl_lite.config.secrets import remember_literals
from verl_lite.data.records import BadRow, Place
from verl_lite.data.text import open_text
from verl_lite.errors import ConfigError, DataError
from verl_lite.tools.functions import describe_problems
from verl_lite.utils.environ import environment


class McpServer(BaseModel):
    """A program to start, or the address of one that runs. `auth_token` is verl's, and means server-sent events."""

    command: str | None = None
    args: list[str] = []
    env: dict[str, str] = {}
    cwd: str | None = None
    url: str | None = None
    headers: dict[str, str] = {}
    auth_token: str | None = None
    type: str | None = None
    transport: str | None = None
    disabled: bool = False

    @model_validator(mode="after")
    def _has_one_way(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("a server needs either a command or a url")
        return self

    @property
    def uses_sse(self) -> bool:
        named = self.type or self.transport
        return named == "sse" if named else bool(self.auth_token) or str(self.url).rstrip("/").endswith("/sse")


class _File(BaseModel):
    servers: dict[str, McpServer] = Field(alias="mcpServers", min_length=1)


@dataclass(frozen=True)
class McpEntry:
    """The servers of one file. `selected` are the tools to offer, and none stands for all."""

    servers: dict[str, McpServer]
    selected: tuple[str, ...] = ()
    calls_per_second: float | None = None
    timeout_s: float | None = None


def read_servers(path: str, encoding: str | None, env_vars: dict[str, str]) -> dict[str, McpServer]:
    """`${NAME}` is filled in from the environment. The file's secrets are remembered, as the config's are."""
    if find_spec("mcp") is None:
        raise ConfigError('MCP servers need the mcp package. Run pip install ".[mcp]" in the verl_lite checkout.')
    try:
        with open_text(Path(path), Place(path), encoding, None) as file:
            servers = _File.model_validate_json(file.read()).servers
    except ValidationError as error:
        raise ConfigError(f"{path} is no list of MCP servers. {describe_problems(error)}.") from None
    except (BadRow, DataError, OSError, UnicodeError) as error:
        raise ConfigError(f"The list of MCP servers {path} cannot be read: {error}") from None
    with environment(env_vars):
        filled = {name: _filled_in(server.model_dump()) for name, server in servers.items() if not server.disabled}
    remember_literals(filled)
    return {name: McpServer(**fields) for name, fields in filled.items()}


def _filled_in(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _filled_in(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_filled_in(item) for item in value]
    return os.path.expandvars(value) if isinstance(value, str) else value
