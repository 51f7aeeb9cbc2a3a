"""Reading a CSV, TSV, xlsx, Parquet or JSON file as a `TextTable`. Each format has one parser."""

import codecs
import io
import json
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from cbmcore.config.errors import UserError, unknown
from cbmcore.data.tables.formats import containers
from cbmcore.data.tables.formats.delimited import read_delimited
from cbmcore.data.tables.formats.text_table import (
    MAX_COLUMNS,
    TITLE_ROWS,
    Layout,
    TextTable,
    check_size,
    either,
    header_of,
    header_row,
    missing_header,
    tidy,
)
from cbmcore.data.words import fold
from cbmcore.store.privacy import private

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet", ".json", ".jsonl")


def read_table(path: Path, layout: Layout) -> TextTable:
    """Read a table in any supported format. Rows above the header, and empty rows, are skipped."""
    try:
        match containers.format_of(path):
            case ".parquet":
                return _parquet(path, layout)
            case ".xlsx":
                return _workbook(path, layout)
            case ".json" | ".jsonl":
                return _records(path, layout)
        return read_delimited(path, text_of(path, layout).encode(), layout)
    except (pa.ArrowException, OSError, zipfile.BadZipFile, KeyError, json.JSONDecodeError) as error:
        raise UserError(f"{path} can't be read as a table: {error}") from None


def text_of(path: Path, layout: Layout) -> str:
    lines = 0
    for chunk in containers.chunks(path):  # A first pass keeps nothing, so that a refusal costs no memory.
        lines = lines + chunk.count(b"\n")
        check_size(f"The start of {path}", lines - TITLE_ROWS, 0)
    data = b"".join(containers.chunks(path))
    try:
        return io.TextIOWrapper(io.BytesIO(data), layout.encoding).read()
    except (UnicodeError, LookupError) as error:
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        cause, name = ("it is UTF-16, Excel's 'Unicode Text'", "utf-16") if is_wide else (error, "cp1252")
        flag = f", or name its encoding with {layout.encoding_flag}{name}" if layout.encoding_flag else ""
        raise UserError(f"{path} can't be read as text ({cause}). Save it as 'CSV UTF-8'{flag}.") from None


def _as_text(value: Any, layout: Layout) -> str:
    """Convert a typed cell to text. A list or a mapping becomes JSON."""
    if isinstance(value, float) and layout.decimal == "comma":
        return str(value).replace(".", ",")
    return "" if value is None else json.dumps(value) if isinstance(value, list | dict) else str(value)


def _parquet(path: Path, layout: Layout) -> TextTable:
    facts = pyarrow.parquet.read_metadata(path)
    check_size(path, facts.num_rows, facts.num_columns)
    containers.check_bytes(path, sum(facts.row_group(i).total_byte_size for i in range(facts.num_row_groups)))
    table = pyarrow.parquet.read_table(path)
    kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")]

    def as_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
        if pa.types.is_nested(column.type) or column.type in (pa.binary(), pa.large_binary()):
            return column
        text = pc.fill_null(column.cast(pa.string()), "")
        is_number = pa.types.is_floating(column.type) or pa.types.is_decimal(column.type)
        return pc.replace_substring(text, ".", ",") if is_number and layout.decimal == "comma" else text

    return tidy(path, layout, [table.column_names[i] for i in kept], [as_text(table.column(i)) for i in kept], 1)


def _records(path: Path, layout: Layout) -> TextTable:
    """Parse JSON that holds a list of objects, or one object a line."""
    text = text_of(path, layout)
    if text.lstrip().startswith("{") and all(f'"{key}"' in text for key in ("images", "annotations", "category_id")):
        raise UserError(
            f"{path} is in COCO's format, which cbmsweep doesn't read. Save a table with a row for each annotation, "
            "and name its corners under `box` in a description."
        )
    if not text.lstrip().startswith("["):
        text = f"[{','.join(filter(str.strip, text.split(chr(10))))}]"
    records = json.loads(text, parse_float=_Number)
    if not records or not all(isinstance(record, dict) for record in records):
        raise UserError(f"{path} must hold one object for each row.")
    names = list(dict.fromkeys(name for record in records for name in record))
    cells = ([record.get(name) for record in records] for name in names)
    texts = ([_as_text(str(cell).lower() if isinstance(cell, bool) else cell, layout) for cell in c] for c in cells)
    return tidy(path, layout, names, [pa.chunked_array([column]) for column in texts], 1)


class _Number(float):
    """A number that keeps its spelling, since 1.10 and 1.1 may be different codes."""

    def __init__(self, spelling: str) -> None:
        self._spelling = spelling

    def __str__(self) -> str:
        return self._spelling


def _workbook(path: Path, layout: Layout) -> TextTable:
    sheets = {
        name: [[_as_text(cell, layout) for cell in row] for row in rows]
        for name, rows in containers.sheets(path).items()
    }
    chosen = _chosen_sheet(path, sheets, layout)
    width = max(map(len, sheets[chosen]), default=0)
    rows = [row + [""] * (width - len(row)) for row in sheets[chosen]]
    header = header_of(rows[:TITLE_ROWS], layout)
    if header is None:
        raise missing_header(path, layout)
    names, above = header
    columns = [pa.chunked_array([[row[place] for row in rows[above:]]], pa.string()) for place in range(width)]
    table = tidy(path, layout, names, columns, above + 1)
    if len(sheets) == 1 or layout.sheet is not None:
        return table
    note = f"Of {len(sheets)} sheets, {private(repr(chosen))} was read. `sheet:` names another."
    return replace(table, notes=(note, *table.notes))


def _chosen_sheet(path: Path, sheets: dict[str, list[list[str]]], layout: Layout) -> str:
    if layout.sheet is not None:
        named = [name for name in sheets if fold(name) == fold(layout.sheet)]
        if not named:
            raise unknown(f"sheet of {path}:", layout.sheet, sheets)
        return named[0]
    places = {name: header_row(rows[:TITLE_ROWS], layout) for name, rows in sheets.items()}
    headers = {name: sheets[name][place] for name, place in places.items() if place is not None}
    tables = [name for name in headers if not _is_key(sheets[name], [h for n, h in headers.items() if n != name])]
    if len(tables) != 1:
        have = f"a column {either(layout.landmarks)}" if layout.landmarks else "a table"
        raise UserError(f"{len(tables)} sheets of {path} have {have}. Name one with `sheet:` in a description.")
    return tables[0]


def _is_key(rows: list[list[str]], other_headers: list[list[str]]) -> bool:
    """Whether a sheet lists another sheet's columns, one below the other."""
    for place in range(max(map(len, rows[:TITLE_ROWS]))):
        cells = {fold(row[place]) for row in rows[:MAX_COLUMNS] if place < len(row)} - {""}
        if any(len(cells & set(map(fold, header))) > 1 for header in other_headers):
            return True
    return False
