from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

# An installed verl keeps its tools under the same names, so one reader serves both.
FUNCTION_TOOL_REGISTRY: dict[str, SimpleNamespace] = {}


def function_tool(name: str | Callable[..., Any] | None = None, *, schema: Any = None) -> Any:
    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        entry = SimpleNamespace(
            name=name if isinstance(name, str) else function.__name__, fn=function, tool_schema=schema
        )
        if FUNCTION_TOOL_REGISTRY.setdefault(entry.name, entry).fn is not function:
            raise ValueError(f"Two tools are named {entry.name}")
        return function

    return register(name) if callable(name) else register
