"""What a row says about its tools and environment. A table's cell may hold any level of that as JSON text."""

from typing import Any

from verl_lite.config.multi_turn import MultiTurnConfig
from verl_lite.data.cells import as_object, decode_cell, read_cell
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
    selected = read_cell(row.extra_info, "tool_selection") or []
    if isinstance(selected, str):
        is_a_list = selected.lstrip().startswith("[")
        selected = decode_cell(selected, "extra_info.tool_selection") if is_a_list else [selected]
    if not isinstance(selected, list | tuple | dict) or not all(isinstance(name, str) for name in selected):
        raise BadRow(f"extra_info.tool_selection must be a list of names, not {preview(selected)}")
    return list(dict.fromkeys(selected))


def tools_kwargs_of(row: Row) -> dict[str, dict[str, Any]]:
    tools = {}
    for name, given in as_object(read_cell(row.extra_info, "tools_kwargs"), "extra_info.tools_kwargs").items():
        place = f"extra_info.tools_kwargs.{name}"
        if isinstance(given, str) and given.lstrip().startswith("{"):
            given = decode_cell(given, place)
        if isinstance(given, dict) and "create_kwargs" in given:
            given = given | {"create_kwargs": as_object(given["create_kwargs"], f"{place}.create_kwargs")}
        tools[name] = given
    return tools
