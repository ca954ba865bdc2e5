"""Gives the rows of Parquet files and hub data sets the values that they would have in JSONL."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from verl_lite.data.records import BadRow, Record, preview

JSON_TYPE = "arrow.json"
# Arrow gives each object in a column the keys of all the others, as nulls. Under these names they would become
# arguments. Elsewhere they stay, because verl's reward files count on finding every key.
WITHOUT_FILLERS = ("tool_calls", "tools_kwargs")


def rows_of(table: pa.RecordBatch | pa.Table) -> Iterator[Record]:
    fields = [field for field in table.schema if needs_decoding(field)]
    for record in table.to_pylist():
        for field in fields:
            record[field.name] = _decoded(record[field.name], field, drops_fillers=False)
        yield record


def needs_decoding(field: pa.Field) -> bool:
    if _is_json(field) or pa.types.is_map(field.type) or field.name in WITHOUT_FILLERS:
        return True
    return any(needs_decoding(field.type.field(index)) for index in range(field.type.num_fields))


def _decoded(value: Any, field: pa.Field, drops_fillers: bool) -> Any:
    kind = field.type
    drops_fillers = drops_fillers or field.name in WITHOUT_FILLERS
    if value is None:
        return None
    if _is_json(field):
        return _from_json(value, field.name)
    if pa.types.is_map(kind):
        return {key: _decoded(item, kind.item_field, drops_fillers) for key, item in value}
    if pa.types.is_struct(kind):
        kept = [inner for inner in kind if not (drops_fillers and _is_a_filler(value[inner.name], inner))]
        return {inner.name: _decoded(value[inner.name], inner, drops_fillers) for inner in kept}
    if isinstance(value, list) and kind.num_fields == 1:
        return [_decoded(item, kind.field(0), drops_fillers) for item in value]
    return value


def _is_a_filler(value: Any, field: pa.Field) -> bool:
    """A key that is null in every row was not filled in for another row's sake."""
    return value is None and not pa.types.is_null(field.type)


def _is_json(field: pa.Field) -> bool:
    """Before version 19, pyarrow leaves the type's name in the field's metadata."""
    in_metadata = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode()
    return getattr(field.type, "extension_name", in_metadata) == JSON_TYPE


def _from_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        raise BadRow(f"{name!r} has the type JSON, but holds {preview(text)}") from None
