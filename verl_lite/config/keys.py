"""The schema as a flat table of dotted keys, and the moves between flat and nested form."""

from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from operator import getitem
from typing import Any, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from verl_lite.config.schema import Config


def _leaves(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _leaves(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name, field


def lineage(key: str) -> list[str]:
    """'a.b.c' -> ['a.b.c', 'a.b', 'a']."""
    return [key.rsplit(".", cut)[0] for cut in range(key.count(".") + 1)]


FIELDS = dict(_leaves(Config))
SECTIONS = {section for key in FIELDS for section in lineage(key)[1:]}
OPEN_DICTS = {key for key, field in FIELDS.items() if get_origin(field.annotation) is dict}


def in_schema(key: str) -> bool:
    return key in FIELDS or not OPEN_DICTS.isdisjoint(lineage(key))


def followed_key(key: str) -> str | None:
    extra = FIELDS[key].json_schema_extra
    return str(extra["follows"]) if isinstance(extra, dict) else None


def value_of(config: Config, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def value_in(tree: Any, key: str) -> Any:
    return reduce(getitem, key.split("."), tree)


def is_set(config: Config, key: str) -> bool:
    """Whether the user gave this key, or one that it follows. Its value may still be the default."""
    section, _, name = key.rpartition(".")
    return name in value_of(config, section).model_fields_set


def flatten(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A dict stays whole where its keys cannot be parts of a dotted key, as in `id2label: {0: ...}`."""
    is_tree = isinstance(value, dict) and value and (key not in FIELDS or key in OPEN_DICTS)
    if is_tree and (not in_schema(key) or all(isinstance(name, str) and name.isidentifier() for name in value)):
        for name, child in value.items():
            yield from flatten(f"{key}.{name}" if key else str(name), child)
    else:
        yield key, value


def nest(values: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in values.items():
        *parents, leaf = key.split(".")
        section = tree
        for parent in parents:
            # Copied, so that a schema default is never written to.
            section[parent] = dict(section[parent]) if isinstance(section.get(parent), dict) else {}
            section = section[parent]
        section[leaf] = value
    return tree


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {name: map_strings(child, change) for name, child in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(child, change) for child in value]
    return change(value) if isinstance(value, str) else value
