"""What a row says about its tools and environment. A table's cell may hold any level of that as JSON text."""

import json
from typing import Any

from verl_lite.config.multi_turn import MultiTurnConfig
from verl_lite.data.columns import column_of
from verl_lite.data.records import BadRow, preview
from verl_lite.data.rows import Row


def environment_of(row: Row, settings: MultiTurnConfig) -> str | None:
    """The name of the environment's class."""
    if not settings.environment.path:
        return None
    named = column_of(row, "environment")
    return str(named).strip() if named else settings.environment.name


def selected_tools(row: Row) -> list[str]:
    """The names in `tool_selection`. A row that lists none may use every tool."""
    selected = row.extra_info.get("tool_selection") or []
    if isinstance(selected, str):
        selected = _decoded(selected, "tool_selection") if selected.lstrip().startswith("[") else [selected]
    if not isinstance(selected, list | tuple | dict) or not all(isinstance(name, str) for name in selected):
        raise BadRow(f"extra_info.tool_selection must be a list of names, not {preview(selected)}")
    return list(dict.fromkeys(selected))


def tools_kwargs_of(row: Row) -> dict[str, dict[str, Any]]:
    tools = {}
    for name, given in _mapping(row.extra_info.get("tools_kwargs"), "tools_kwargs").items():
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = _decoded(given, f"tools_kwargs.{name}")
        if isinstance(given, dict) and "create_kwargs" in given:
            given = given | {"create_kwargs": _mapping(given["create_kwargs"], f"tools_kwargs.{name}.create_kwargs")}
        tools[name] = given
    return tools


def _mapping(value: Any, name: str) -> dict[str, Any]:
    if isinstance(value, str):
        value = _decoded(value, name) if value.strip() else None
    if not isinstance(value, dict | None):
        raise BadRow(f"extra_info.{name} must be an object, not {preview(value)}")
    return value or {}


def _decoded(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        raise BadRow(f"extra_info.{name} is not valid JSON: {preview(text)}") from None
