"""Tools that are typed functions or methods. This runs in a supervised process."""

import inspect
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import is_dataclass
from functools import partial, wraps
from types import MethodType, ModuleType
from typing import Any, get_args, get_type_hints

from pydantic import BaseModel, ConfigDict, PydanticUserError, TypeAdapter, ValidationError, validate_call

from verl_lite.registry import TOOL_MARK
from verl_lite.supervisor.calls import UnusableProgramError
from verl_lite.supervisor.worker import call_without_blocking
from verl_lite.tools.calls import Schema
from verl_lite.tools.returns import Returned, is_a_rewarded_response

LENIENT = ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)


class BadArgumentsError(Exception):
    """The model's arguments do not fit the function."""


class FunctionTool:
    def __init__(self, name: str, function: Callable[..., Any], schema: Schema | None, is_verls: bool) -> None:
        self.name = name
        self._function = function
        self._schema = schema
        self._is_verls = is_verls
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise UnusableProgramError(f"the tool {name} yields its results, but it must return them all at once.")

        @wraps(function)
        def converted(**arguments: Any) -> dict[str, Any]:
            return arguments

        self._convert = validate_call(config=LENIENT)(converted)

    def schema(self) -> Schema:
        if not self._schema:
            return _schema_of(self._function, self.name)
        return {"type": "function", "function": self._schema.get("function", self._schema) | {"name": self.name}}

    async def __call__(self, arguments: dict[str, Any]) -> Returned:
        return await self._call(self._function, arguments)

    async def _call(
        self, function: Callable[..., Any], arguments: dict[str, Any], thread: ThreadPoolExecutor | None = None
    ) -> Returned:
        try:
            converted = self._convert(**arguments)
        except ValidationError as error:
            raise BadArgumentsError(f"Wrong arguments for {self.name}. {describe_problems(error)}.") from None
        result = await call_without_blocking(partial(function, **converted), thread)
        if isinstance(result, tuple) and 1 <= len(result) <= 3 and (self._is_verls or is_a_rewarded_response(result)):
            return Returned(*result)
        return Returned(result)


class MethodTool(FunctionTool):
    """A marked method. Each episode has an instance of its class."""

    def __init__(self, owner: type, method: Callable[..., Any]) -> None:
        name, schema = getattr(method, TOOL_MARK)
        super().__init__(name, MethodType(method, owner), schema, False)  # Binding it hides `self` from the schema.
        self.owner = owner
        self._method = method

    async def call_on(self, instance: Any, thread: ThreadPoolExecutor, arguments: dict[str, Any]) -> Returned:
        return await self._call(MethodType(self._method, instance), arguments, thread)


def method_tools(owner: type) -> list[MethodTool]:
    return [MethodTool(owner, method) for _, method in inspect.getmembers_static(owner, _is_marked)]


def _is_marked(value: Any) -> bool:
    return isinstance(getattr(value, TOOL_MARK, None), tuple)


def describe_problems(error: ValidationError) -> str:
    return "; ".join(f"{'.'.join(map(str, one['loc']))}: {one['msg']}" for one in error.errors())


def function_tools(module: ModuleType) -> list[FunctionTool]:
    """Those that the file defines or imports, and those that verl's decorator has seen."""
    marked = {id(value): value for value in vars(module).values() if _is_marked(value)}
    tools = [
        FunctionTool(getattr(one, TOOL_MARK)[0], one, getattr(one, TOOL_MARK)[1], False) for one in marked.values()
    ]
    classes = [value for value in vars(module).values() if isinstance(value, type)]
    for owner in dict.fromkeys(classes):
        is_a_base = any(other is not owner and owner in other.__mro__ for other in classes)
        if not (is_a_base or hasattr(owner, "step")):  # An environment's tools are for its own episodes.
            tools += method_tools(owner)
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
    if unhinted := [one for one, parameter in parameters.items() if parameter.annotation is parameter.empty]:
        raise UnusableProgramError(f"the tool {name} has no schema: its argument {unhinted[0]} is missing a type hint.")
    hints = get_type_hints(function)
    own_types = {one: hints[one] for one in parameters if _has_fields(hints[one])}
    # transformers insists on a description of each argument. Where there is none, its name must do.
    documented = wraps(function)(lambda: None)
    lines = [f"    {one}: {described.get(one) or one}" for one in parameters]
    documented.__doc__ = "\n".join([summary, "", "Args:", *lines] if lines else [summary])
    documented.__annotations__ = {one: Any if one in own_types else hints[one] for one in parameters}
    try:
        found = templates.get_json_schema(documented)["function"]["parameters"]
        _add_own_types(found, own_types)
    except (templates.TypeHintParsingException, templates.DocstringParsingException, PydanticUserError) as error:
        raise UnusableProgramError(f"the tool {name} has no schema: {error}") from None
    return {"type": "function", "function": {"name": name, "description": summary, "parameters": found}}


def _has_fields(hint: Any) -> bool:
    """Whether a hint holds a pydantic model, a dataclass or a TypedDict, which transformers cannot describe."""
    if isinstance(hint, type) and (issubclass(hint, BaseModel) or is_dataclass(hint) or hasattr(hint, "__total__")):
        return True
    return any(map(_has_fields, get_args(hint)))


def _add_own_types(parameters: dict[str, Any], hints: dict[str, Any]) -> None:
    """pydantic describes these all at once, so that they share one set of definitions."""
    adapters: Any = [(name, "validation", TypeAdapter(hint)) for name, hint in hints.items()]
    schemas, definitions = TypeAdapter.json_schemas(adapters)
    for (name, _), schema in schemas.items():
        choices = [choice for choice in schema.get("anyOf", ()) if choice != {"type": "null"}]
        if len(choices) == 1:  # Chat templates know an optional value in transformers' form.
            schema = choices[0] | {"nullable": True}
        parameters["properties"][name] = schema | parameters["properties"][name]
    parameters |= definitions
