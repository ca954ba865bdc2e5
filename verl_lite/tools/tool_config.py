"""Reads verl's YAML file of tools, on the driver. An entry's `config` is OmegaConf's, and its schema is plain text."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, PositiveFloat, ValidationError

from verl_lite.config.multi_turn import MULTI_TURN
from verl_lite.config.secrets import remember_literals, remember_variables
from verl_lite.data.records import BadRow, Place
from verl_lite.data.text import check_text, open_text
from verl_lite.errors import ConfigError, DataError
from verl_lite.tools.functions import describe_problems
from verl_lite.tools.mcp_config import McpEntry, read_servers
from verl_lite.tools.schemas import SchemaError, check_schema
from verl_lite.tools.verl_tools import ToolEntry
from verl_lite.utils.environ import environment

KEY = f"{MULTI_TURN}.tool_config_path"
ENTRY_KEYS = ("class_name", "config", "tool_schema", "mcp")
TAG = "tag:yaml.org,2002:"
ALWAYS_TEXT = ("name", "description", "title", "type", "required", "pattern", "format")
VALUES = ("enum", "const", "default", "example", "examples")
EXPONENT = re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+")


@dataclass(frozen=True)
class _Listing:
    """The file without its schemas, and each entry's schema."""

    rest: str
    schemas: list[Any]


class _VerlsMcp(BaseModel):
    mcp_servers_config_path: str
    tool_selected_list: list[str] | None = None
    rate_limit: PositiveFloat | None = None
    timeout: PositiveFloat | None = None


def read_tool_config(path: str, encoding: str | None, env_vars: dict[str, str]) -> list[ToolEntry | McpEntry]:
    """The secrets in the entries' `config` are remembered, as those of the run's config are."""
    if not Path(path).is_file():
        raise ConfigError(f"There is no file {path}. Check {KEY}.")
    try:
        listing = _split(_compose(path, encoding), path)
        tree = OmegaConf.create(listing.rest)
        written: Any = OmegaConf.to_container(tree)
        with environment(env_vars):
            remember_variables({"tools": written})
            resolved: Any = OmegaConf.to_container(tree, resolve=True)
    except yaml.MarkedYAMLError as error:  # Its own text quotes the line, which may hold a secret.
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ConfigError(f"{path}{line} is not valid YAML: {error.problem}.") from None
    except (BadRow, DataError, yaml.YAMLError, OSError, UnicodeError, RecursionError) as error:
        raise ConfigError(f"{path} cannot be read: {error}") from None
    except OmegaConfBaseException as error:
        raise ConfigError(
            f"{path}: {error.full_key} cannot be filled in: {str(error).splitlines()[0]}. "
            r"To keep ${...} as text, write \${...}."
        ) from None
    remember_literals(resolved)
    entries: list[ToolEntry | McpEntry] = []
    for fields, schema in zip(resolved["tools"], listing.schemas, strict=True):
        entry = _entry(fields, schema, path)
        is_mcp = entry.config.get("type") == "mcp"
        entries.append(_mcp_entry(entry, fields.get("mcp"), encoding, env_vars) if is_mcp else entry)
    return entries


def _compose(path: str, encoding: str | None) -> yaml.Node | None:
    place = Place(path)
    with open_text(Path(path), place, encoding, None) as file:
        text = file.read()
    check_text(text, place)
    return yaml.compose(text, yaml.SafeLoader)


def _split(root: yaml.Node | None, path: str) -> _Listing:
    entries = _fields(root).get("tools")
    if root is None or not isinstance(entries, yaml.SequenceNode) or not entries.value:
        raise ConfigError(f"{path} needs a list named `tools`. For a Python file, use function_tool_path.")
    nodes = [_fields(entry).get("tool_schema") for entry in entries.value]
    for entry, node in zip(entries.value, nodes, strict=True):
        if node:
            entry.value = [(key, value) for key, value in entry.value if key.value != "tool_schema"]
    rest = yaml.serialize(root)
    schemas = []
    for node in nodes:
        _keep_text_as_text(node)
        schemas.append(yaml.SafeLoader("").construct_document(node) if node else None)
    return _Listing(rest, schemas)


def _fields(node: yaml.Node | None) -> dict[str, yaml.Node]:
    """A mapping's values by key, with those that `<<` merges in."""
    if not isinstance(node, yaml.MappingNode):
        return {}
    if any(key.tag == f"{TAG}merge" for key, _ in node.value):
        yaml.SafeLoader("").flatten_mapping(node)
        node.value = list({str(key.value): (key, value) for key, value in node.value}.values())  # The last one holds.
    return {str(key.value): value for key, value in node.value}


def _keep_text_as_text(node: yaml.Node | None) -> None:
    """YAML reads `no` as a boolean and `1.10` as a number. Where a schema wants text, they stay as written."""
    if isinstance(node, yaml.SequenceNode):
        for child in node.value:
            _keep_text_as_text(child)
    if not isinstance(node, yaml.MappingNode):
        return
    fields = _fields(node)
    types = {scalar.value for scalar in _scalars(fields.get("type"))} - {"null"}
    for key, value in node.value:
        key.tag = f"{TAG}str"
        for scalar in _scalars(value):
            if _is_text(key.value, scalar, types):
                scalar.tag = f"{TAG}str"
            elif not scalar.style and EXPONENT.fullmatch(scalar.value):  # PyYAML alone takes 1e-3 for text.
                scalar.tag = f"{TAG}float"
        _keep_text_as_text(value)


def _is_text(key: str, scalar: yaml.ScalarNode, types: set[str]) -> bool:
    if scalar.tag == f"{TAG}null":
        return key == "type"
    is_plain_boolean = scalar.value.lower() in ("true", "false")
    if key in ALWAYS_TEXT:
        return not (key == "required" and is_plain_boolean)
    if key in VALUES and types == {"string"}:
        return True
    if key in VALUES and scalar.tag == f"{TAG}bool" and not is_plain_boolean:
        return types != {"boolean"}
    return scalar.tag == f"{TAG}timestamp"


def _scalars(node: yaml.Node | None) -> Iterator[yaml.ScalarNode]:
    """The node itself, or the items of a list."""
    for one in node.value if isinstance(node, yaml.SequenceNode) else [node]:
        if isinstance(one, yaml.ScalarNode):
            yield one


def _entry(entry: Any, schema: Any, path: str) -> ToolEntry:
    for key in entry if isinstance(entry, dict) else ():
        if key not in ENTRY_KEYS and (near := get_close_matches(str(key), ENTRY_KEYS, n=1, cutoff=0.7)):
            raise ConfigError(f"{path} has the unknown key {key} (did you mean {near[0]}?).")
    if not isinstance(entry, dict) or "." not in str(entry.get("class_name")):
        raise ConfigError(f"Each entry of {path} needs a class_name such as my_tools.Search.")
    name = entry["class_name"]
    settings = entry.get("config") or {}
    if not isinstance(settings, dict):
        raise ConfigError(f"The config of {name} in {path} must be a mapping.")
    if settings.get("type", "native") not in ("native", "mcp"):
        raise ConfigError(f"{name} has the type {settings['type']}, and only native and mcp tools are supported.")
    if isinstance(schema, str):
        raise ConfigError(f"The tool_schema of {name} in {path} is text. Write it out, or use a YAML alias.")
    if schema:
        try:
            check_schema(schema)
        except SchemaError as error:
            raise ConfigError(f"The tool_schema of {name} in {path} {error}.") from None
    return ToolEntry(name, settings, schema or None, path)


def _mcp_entry(entry: ToolEntry, section: Any, encoding: str | None, env_vars: dict[str, str]) -> McpEntry:
    place = f"{entry.class_name} in {entry.path}"
    if not entry.class_name.startswith("verl.tools.mcp_"):
        raise ConfigError(
            f"The code of {place} would not run, because the model reads an MCP server's text as it is. "
            "If that will do, write class_name: verl.tools.mcp_base_tool.MCPBaseTool."
        )
    try:
        settings = _VerlsMcp.model_validate(entry.config | (section if isinstance(section, dict) else {}))
    except ValidationError as error:
        raise ConfigError(
            f"The sections config and mcp of {place} are not valid. {describe_problems(error)}."
        ) from None
    file = Path(settings.mcp_servers_config_path).expanduser()
    if not file.exists():
        file = Path(entry.path).parent / file
    servers = read_servers(str(file), encoding, env_vars)
    return McpEntry(servers, tuple(settings.tool_selected_list or ()), settings.rate_limit, settings.timeout)
