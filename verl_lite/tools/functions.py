"""Tools that are typed functions. This runs in a supervised process."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, ValidationError, validate_call

from verl_lite.registry import TOOL_MARK
from verl_lite.supervisor.calls import UnusableProgramError
from verl_lite.supervisor.worker import call_without_blocking
from verl_lite.tools.calls import Schema

LENIENT = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


class BadArgumentsError(Exception):
    """The model's arguments do not fit the function."""


class FunctionTool:
    def __init__(self, name: str, function: Callable[..., Any], schema: Schema | None, is_verls: bool) -> None:
        self.name, self._function, self._schema, self._is_verls = name, function, schema, is_verls

        @wraps(function)
        def converted(**arguments: Any) -> dict[str, Any]:
            return arguments

        self._convert = validate_call(config=LENIENT)(converted)

    def schema(self) -> Schema:
        if not self._schema:
            return _schema_of(self._function, self.name)
        return {"type": "function", "function": self._schema.get("function", self._schema) | {"name": self.name}}

    async def __call__(self, arguments: dict[str, Any]) -> tuple[Any, Any]:
        """The response, and the reward that a tuple gives after it."""
        try:
            converted = self._convert(**arguments)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())
            raise BadArgumentsError(f"Wrong arguments for {self.name}. {'; '.join(problems)}.") from None
        result = await call_without_blocking(partial(self._function, **converted))
        if isinstance(result, tuple) and 1 <= len(result) <= 3 and (self._is_verls or _is_a_rewarded_response(result)):
            return result[0], result[1] if result[1:] else None
        return result, None


def _is_a_rewarded_response(result: tuple[Any, ...]) -> bool:
    """("right", 1.0) is one. ("Paris", 75) and a pair of coordinates are responses themselves."""
    is_response = isinstance(result[0], str | dict) or hasattr(result[0], "text")
    return is_response and len(result) > 1 and isinstance(result[1], float | None)


def function_tools(module: ModuleType) -> list[FunctionTool]:
    """Those that the file defines or imports, and those that verl's decorator has seen."""
    marked = {id(value): value for value in vars(module).values() if isinstance(getattr(value, TOOL_MARK, 0), tuple)}
    tools = [
        FunctionTool(getattr(one, TOOL_MARK)[0], one, getattr(one, TOOL_MARK)[1], False) for one in marked.values()
    ]
    for entry in getattr(sys.modules.get("verl.tools.function_tool"), "FUNCTION_TOOL_REGISTRY", {}).values():
        tools.append(FunctionTool(entry.name, entry.fn, entry.tool_schema and plain_schema(entry.tool_schema), True))
    if not tools:
        raise UnusableProgramError(f"{module.__file__} has no function that is marked with @verl_lite.function_tool.")
    return tools


def plain_schema(schema: Any) -> Schema:
    """verl's schemas are pydantic models."""
    return schema if isinstance(schema, dict) else schema.model_dump(exclude_unset=True, exclude_none=True)


def _schema_of(function: Callable[..., Any], name: str) -> Schema:
    from transformers.utils import chat_template_utils as templates  # It takes seconds, so only the pre-flight waits.

    parameters = inspect.signature(function).parameters
    if unnamed := [
        str(one) for one in parameters.values() if one.kind not in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)
    ]:
        raise UnusableProgramError(f"the tool {name} takes {unnamed[0]}, but a model can only pass arguments by name.")
    summary, described, _ = templates.parse_google_format_docstring(inspect.getdoc(function) or "")
    if not summary:
        raise UnusableProgramError(f"the tool {name} needs a docstring, which tells the model what it is for.")
    # transformers insists on a description of each argument. Where there is none, its name must do.
    documented = wraps(function)(lambda: None)
    lines = [f"    {one}: {described.get(one) or one}" for one in parameters]
    documented.__doc__ = "\n".join([summary, "", "Args:", *lines] if lines else [summary])
    try:
        found = templates.get_json_schema(documented)["function"]
    except (templates.TypeHintParsingException, templates.DocstringParsingException) as error:
        raise UnusableProgramError(f"the tool {name} has no schema: {error}") from None
    return {"type": "function", "function": {"name": name, "description": summary, "parameters": found["parameters"]}}
