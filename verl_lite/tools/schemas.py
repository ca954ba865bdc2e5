"""A tool's JSON schema: checking it, putting it in a form that chat templates can show, and reading types from it."""

import json
from collections.abc import Collection, Iterator
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from verl_lite.tools.calls import Schema
from verl_lite.tools.syntax import Cursor, python_value

Parameters = dict[str, Any]  # Each parameter's schema, by its name.

TOOL_KEYS = ("type", "function")
FUNCTION_KEYS = ("name", "description", "parameters", "strict", "return", "returns", "response")
# The keywords whose value is a schema or a list of schemas, and those whose value maps names to schemas.
NESTED = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf", "allOf", "not", "if", "then", "else")
NAMED = ("properties", "patternProperties", "$defs", "definitions")
KEYWORDS = (
    *NESTED,
    *NAMED,
    *("type", "description", "title", "required", "enum", "const", "default", "example", "examples", "nullable"),
    *("format", "pattern", "minLength", "maxLength", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("multipleOf", "minItems", "maxItems", "uniqueItems", "contains", "minContains", "maxContains", "additionalItems"),
    *("unevaluatedItems", "minProperties", "maxProperties", "propertyNames", "unevaluatedProperties", "dependencies"),
    *("dependentRequired", "dependentSchemas", "discriminator", "deprecated", "readOnly", "writeOnly", "strict"),
    *("$ref", "$schema", "$id", "$comment"),
)
JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


class SchemaError(Exception):
    """The message continues a sentence whose subject is the schema."""


def parameters_of(schema: Schema) -> Parameters:
    parameters = with_references_inlined(schema["function"].get("parameters") or {})
    return parameters.get("properties") or {}


def check_schema(schema: Any) -> None:
    """A misspelt key would leave the model with a tool that has no parameters, or other ones than were meant."""
    if not isinstance(schema, dict):
        raise SchemaError("must be a mapping with the keys type and function")
    function = schema.get("function")
    _check_keys(schema, TOOL_KEYS, "", allows_others=isinstance(function, dict))
    if not isinstance(function, dict):
        raise SchemaError("needs the key function, with the tool's name, description and parameters under it")
    if misplaced := [key for key in FUNCTION_KEYS[:3] if key in schema and key not in function]:
        raise SchemaError(f"has {misplaced[0]} beside function, but it belongs under function")
    _check_keys(function, FUNCTION_KEYS, "function.", allows_others="parameters" in function)
    if not isinstance(function.get("name"), str):
        raise SchemaError("needs a function.name")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or not isinstance(parameters.get("properties", {}), dict):
        raise SchemaError("must list its parameters by name, in a mapping under function.parameters.properties")
    _check_keys(parameters, KEYWORDS, "function.parameters.", allows_others="properties" in parameters)
    _check_nested(parameters, "function.parameters.")


def _check_nested(schema: dict[str, Any], place: str) -> None:
    required = schema.get("required")
    names = schema.get("properties")
    if isinstance(required, list) and isinstance(names, dict):
        for name in required:
            if name not in names:
                raise SchemaError(f"requires {name}, which is not in {place}properties{_nearest(name, names)}")
    for path, child in _children(schema):
        _check_keys(child, KEYWORDS, f"{place}{path}.", allows_others=True)
        _check_nested(child, f"{place}{path}.")


def _check_keys(mapping: dict[str, Any], known: Collection[str], place: str, allows_others: bool) -> None:
    """Schemas may have keys of their own, so with `allows_others` only a near miss of an absent key is refused."""
    for key in mapping:
        if key in known or str(key).startswith("x-"):
            continue
        hint = _nearest(key, [name for name in known if name not in mapping])
        if hint or not allows_others:
            advice = hint or ". The parameters go under function.parameters.properties"
            raise SchemaError(f"has the unknown key {place}{key}{advice}")


def _nearest(name: Any, known: Collection[str]) -> str:
    matches = get_close_matches(str(name), [str(one) for one in known], n=1, cutoff=0.75)
    return f" (did you mean {matches[0]}?)" if matches else ""


def _children(schema: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The schemas directly inside this one, each with its path."""
    for key, value in schema.items():
        if key in NAMED and isinstance(value, dict):
            found = {f"{key}.{name}": child for name, child in value.items()}
        elif key in NESTED and isinstance(value, list):
            found = {f"{key}.{index}": child for index, child in enumerate(value)}
        else:
            found = {key: value} if key in NESTED else {}
        yield from ((path, child) for path, child in found.items() if isinstance(child, dict))


def with_references_inlined(root: dict[str, Any]) -> dict[str, Any]:
    """Many chat templates print only a parameter's own type and properties, so each `$ref` gives way to its target.

    A definition that contains itself keeps its inner `$ref`, and the definitions then stay too.
    """
    kept: list[str] = []

    def inline(schema: Any, within: tuple[str, ...]) -> Any:
        if isinstance(schema, list):
            return [inline(child, within) for child in schema]
        if not isinstance(schema, dict):
            return schema
        reference = schema.get("$ref")
        if isinstance(reference, str):
            target = _target_of(reference, root)
            own = {key: value for key, value in schema.items() if key != "$ref"}
            if reference not in within:
                return inline(target | own, (*within, reference))
            kept.append(reference)
            return {"type": target.get("type", "object")} | schema
        inlined = dict(schema)
        for key, value in schema.items():
            if key in NESTED:
                inlined[key] = inline(value, within)
            elif key in ("properties", "patternProperties") and isinstance(value, dict):
                inlined[key] = {name: inline(child, within) for name, child in value.items()}
        return inlined

    result = inline(root, ("#",))
    return {key: value for key, value in result.items() if kept or key not in ("$defs", "definitions")}


def _target_of(reference: str, root: dict[str, Any]) -> dict[str, Any]:
    start, *path = reference.split("/")
    target: Any = root if start == "#" else None
    for key in path:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    if not isinstance(target, dict):
        raise SchemaError(f"has the $ref {reference}, which leads to nothing under function.parameters")
    return target


def typed_value(text: str, schema: Any) -> Any:
    """The value of an argument in a format that writes 7 and "7" alike. Text that fits no type stays text.

    Where the parameter may be a string, the text becomes another value only if that value is written just so: for
    `int | str`, 7 is a number and 007 is text.
    """
    types = _types_of(schema)
    if "number" in types:
        types.add("integer")
    if not types - {"string"}:
        return text
    with suppress(ValueError, OverflowError):
        cursor = Cursor(text)
        value = python_value(cursor)
        fits = cursor.is_at_end and JSON_TYPES[type(value)] in types and not isinstance(value, str)
        is_exact = isinstance(value, list | dict) or text in (str(value), json.dumps(value))
        if fits and (is_exact or "string" not in types):
            return value
    return text if "string" in types else _loosely_typed(text, types)


def _loosely_typed(text: str, types: set[str]) -> Any:
    """For spellings such as 007, 3.0 and TRUE, where the parameter cannot be a string."""
    with suppress(ValueError):
        if "integer" in types:
            return int(text)
    with suppress(ValueError, OverflowError):
        number = float(text)
        is_whole = number == int(number)  # This raises unless the number is finite.
        if "number" in types:
            return number
        if "integer" in types and is_whole:
            return int(number)
    word = text.strip().lower()
    if "boolean" in types and word in ("true", "false", "1", "0"):
        return word in ("true", "1")
    return text


def _types_of(schema: Any) -> set[str]:
    if not isinstance(schema, dict):
        return set()
    declared = schema.get("type")
    types = {declared} if isinstance(declared, str) else {str(one) for one in _listed(declared)}
    if not types:
        choices = [schema["const"]] if "const" in schema else _listed(schema.get("enum"))
        types = {JSON_TYPES[type(choice)] for choice in choices}
    for key in ("anyOf", "oneOf", "allOf"):
        for choice in _listed(schema.get(key)):
            types |= _types_of(choice)
    if schema.get("nullable"):
        types.add("null")
    return types


def _listed(value: Any) -> list[Any]:
    """An agent's request may hold anything where a schema has a list."""
    return value if isinstance(value, list) else []
