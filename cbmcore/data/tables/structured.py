"""Cells that hold more than one value: vectors, lists of labels, records, and embedded images."""

import ast
import json
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbmcore.config.digests import bytes_digest, digest
from cbmcore.config.errors import UserError
from cbmcore.data.images.inputs import ImageFiles
from cbmcore.data.tables.column import Column
from cbmcore.data.tables.formats.text_table import TextTable
from cbmcore.data.words import truth_value
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.cache import cached, require_disk

_BRACKETED = r"(?s)^(\[.*\]|\{.*\})$"
_SCALARS = str | int | float | None


def _parsed(text: str) -> Any:
    """Parse JSON, or what Python or NumPy prints. Return None if it is neither."""
    if not re.match(_BRACKETED, text):
        return None
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    with_commas = re.sub(r"(?<=[\d.'])\s+(?=[-\d'])", ",", text) if "," not in text else text
    with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        value = ast.literal_eval(with_commas)
        return sorted(value, key=str) if isinstance(value, set) else value
    return None


def structures(column: Column) -> list[Any] | None:
    """Each spelling's list or mapping, with None for an unknown one. None if the column's cells aren't such."""
    if not pc.any(pc.match_substring_regex(column.spellings, _BRACKETED)).as_py():
        return None
    values = [None if missing else _parsed(text) for text, missing in zip(column.texts, column.missing, strict=True)]
    is_bracketed = np.array([bool(re.match(_BRACKETED, text)) and "," in text for text in column.texts])
    is_plain = np.array([value is None for value in values]) & ~column.missing
    if not is_plain.any():
        return values
    if is_bracketed.any() or column.counts[is_plain].sum() < column.counts[~column.missing].sum() / 10:
        raise column.error(is_plain, f"isn't a list or JSON, in a column of such. {_what_to_do(column)}")
    return None


def _what_to_do(column: Column) -> str:
    return (
        f"Give each value a column of its own, keep the cells whole with --set 'data.categorical={column.name}', or "
        f"leave them out with --set 'data.ignore={column.name}'."
    )


def labels_in(values: list[Any]) -> list[list[str]] | None:
    """Each spelling's labels, if the cells are lists of words, or of different lengths."""
    known = [value for value in values if value is not None]
    if not all(isinstance(value, list) and all(isinstance(item, str | int) for item in value) for value in known):
        return None
    has_words = any(isinstance(item, str) and truth_value(item) is None for value in known for item in value)
    if not has_words and len(set(map(len, known))) == 1:
        return None
    return [[str(item) for item in value or ()] for value in values]


def fields_in(name: str, column: Column, values: list[Any]) -> dict[str, Column]:
    """A column for each place of a vector, or for each key of a record. Every cell must have the same."""

    def as_fields(value: Any) -> dict[str, Any]:
        if isinstance(value, list):
            return {f"{name}[{place}]": item for place, item in enumerate(value)}
        return {f"{name}.{key}": item for key, item in value.items()}

    records = [None if value is None else as_fields(value) for value in values]
    first = next(record for record in records if record is not None)
    is_odd = [
        record is not None
        and (record.keys() != first.keys() or not all(isinstance(v, _SCALARS) for v in record.values()))
        for record in records
    ]
    if any(is_odd) or not first:
        problem = "is nested, or has other keys or another length than the column's first cell."
        raise column.error(np.array(is_odd) | (not first), f"{problem} {_what_to_do(column)}")
    plain = replace(column, decimal="point")
    return {
        field: plain.respelt(["" if not record or record[field] is None else str(record[field]) for record in records])
        for field in first
    }


def vectors_in(table: TextTable, name: str) -> Array | None:
    """[N, width] from a Parquet column of lists of numbers, with NaN where it is null. None for any other column."""
    cells = table.columns[name]
    if not hasattr(cells.type, "value_type"):
        return None
    lengths = pc.list_value_length(cells).drop_null().to_numpy()
    is_present = cells.is_valid().to_numpy()
    if len(np.unique(lengths)) != 1 or not pa.types.is_primitive(cells.type.value_type):
        return None
    vectors = np.full((len(cells), lengths[0]), np.nan, np.float32)
    vectors[is_present] = pc.list_flatten(cells).cast(pa.float32(), safe=False).to_numpy().reshape(-1, lengths[0])
    return vectors


def embedded_images(table: TextTable, name: str) -> ImageFiles:
    """Unpack a Parquet column of image files' bytes, as Hugging Face writes it, into the cache once."""
    cells = table.columns[name]
    if pa.types.is_struct(cells.type) and cells.type.get_field_index("bytes") >= 0:
        cells = pc.struct_field(cells, "bytes")
    if cells.type not in (pa.binary(), pa.large_binary()) or cells.null_count:
        raise UserError(f"Column '{name}' must hold a path or an image file's bytes in every row.")
    keys = [bytes_digest(cell.as_py()) for cell in cells]

    def unpack(folder: Path) -> None:
        folder.mkdir(exist_ok=True)
        require_disk(folder, cells.nbytes, f"Unpacking the images of '{name}'")
        for key, cell in zip(keys, cells, strict=True):
            (folder / key).write_bytes(cell.as_py())

    return ImageFiles(cached(f"embedded/{digest(keys)}", unpack), np.array(keys, object))
