"""From a run's row and its parts' columns to Arrow tables in the stored schemas."""

from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import numpy as np
import pyarrow as pa

from cbmcore.config.section import Section
from cbmcore.store.rows import Row
from cbmcore.store.schema import TABLES

KeyTypes = tuple[type[Section], ...]
"""The config sections of every model and dataset. Each row has all their keys, since a reader of the folder takes its
first file's columns."""
_ARROW_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64()}
_COLUMN_TYPES = (list, np.ndarray, pa.Array)


def as_table(table: str, columns: dict[str, Any]) -> pa.Table:
    """A scalar fills its column, a missing column is null, and so is NaN. A matrix becomes a column of lists."""
    length = max(len(values) for values in columns.values() if isinstance(values, _COLUMN_TYPES))
    schema = TABLES[table]
    return pa.Table.from_arrays(
        [_column(columns.get(field.name), field.type, length) for field in schema], schema=schema
    )


def _column(values: Any, kind: pa.DataType, length: int) -> pa.Array:
    if values is None:
        return pa.nulls(length, kind)
    if not isinstance(values, _COLUMN_TYPES):
        if pa.types.is_dictionary(kind):
            return pa.DictionaryArray.from_arrays(np.zeros(length, np.int32), pa.array([values]))
        return pa.repeat(pa.scalar(values, kind), length)
    if isinstance(values, np.ndarray) and values.ndim == 2:
        ends = np.arange(length + 1, dtype=np.int32) * values.shape[1]
        values = pa.ListArray.from_arrays(ends, values.ravel())
    elif not isinstance(values, pa.Array):
        values = pa.array(values, from_pandas=True)
    return values if values.type == kind else values.cast(kind)


def row_as_table(row: Row, key_types: KeyTypes) -> pa.Table:
    schema = _runs_schema(key_types)
    for key in sorted(row.keys() - set(schema.names)):  # Of a user's model that this process hasn't imported.
        if row[key] is not None:
            schema = schema.append(pa.field(key, pa.scalar(row[key]).type))
    text = {field.name for field in schema if field.type == pa.string()}
    row = {key: str(value) if key in text and value is not None else value for key, value in row.items()}
    return pa.Table.from_pylist([row], schema)


@cache
def _runs_schema(key_types: KeyTypes) -> pa.Schema:
    keys = {key: _arrow_type(info.annotation) for section in key_types for key, info in section.dotted_fields().items()}
    return pa.schema([*TABLES["runs"], *sorted(keys.items())], TABLES["runs"].metadata)


def _arrow_type(annotation: Any) -> pa.DataType:
    """What is no plain number or flag is stored as text."""
    origin = get_origin(annotation)
    if origin is None:
        return _ARROW_TYPES.get(annotation, pa.string())
    inner = next(argument for argument in get_args(annotation) if argument is not NoneType)
    if origin is Literal:
        return _arrow_type(type(inner))
    return _arrow_type(inner) if origin in (Union, UnionType, Annotated) else pa.string()
