"""Reading a CSV, TSV, xlsx or Parquet file into named columns of text."""

import csv
import io
import zipfile
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError
from cbmcore.data.files import fold, read_text

MAX_ROWS = 5_000_000
MAX_COLUMNS = 20_000
MAX_BYTES = 4_000_000_000
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 30


@dataclass(frozen=True)
class TextTable:
    columns: dict[str, pa.ChunkedArray]
    """Stripped text, empty where a cell is empty."""
    lines: Array
    """The row of the file, as a spreadsheet numbers it, that each sample came from."""


def read_table(path: Path, landmark: str, encoding: str = "utf-8-sig") -> TextTable:
    """The header is the first row with a cell called `landmark`. Rows above it and empty rows are skipped."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over the limit of {MAX_BYTES / 1e9:.0f} GB. Use a sample of its rows.")
    try:
        if path.suffix.lower() == ".parquet":
            _check_size(path, pyarrow.parquet.read_metadata(path).num_rows, 0)
            table = pyarrow.parquet.read_table(path)
            kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
            columns = [pc.fill_null(table.column(i).cast(pa.string()), "") for i in kept]
            return _tidy(path, [table.column_names[i] for i in kept], columns, 1)
        if path.suffix.lower() == ".xlsx":
            return _delimited(path, _sheet_as_text(path, landmark), landmark)
        fix = "Save it as 'CSV UTF-8', or name its encoding with --set data.encoding=cp1252."
        return _delimited(path, read_text(path, encoding, fix).encode(), landmark)
    except (pa.ArrowException, zipfile.BadZipFile, csv.Error, KeyError) as error:
        raise UserError(f"{path} can't be read as a table: {error}") from None


def _check_size(path: Path, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        size = f"{rows:,} rows" if rows > MAX_ROWS else f"{columns:,} columns"
        raise UserError(f"{path} has {size}. The limits are {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns.")


def _sheet_as_text(path: Path, landmark: str) -> bytes:
    import openpyxl

    found = []
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        for sheet in workbook.worksheets:
            sheet.reset_dimensions()
            rows = [["" if cell is None else str(cell) for cell in row] for row in sheet.iter_rows(values_only=True)]
            if any(fold(landmark) in map(fold, row) for row in rows[:_TITLE_ROWS]):
                found.append(rows)
    if len(found) != 1:
        raise UserError(f"{len(found)} sheets of {path} have a column '{landmark}'. Exactly one must.")
    width = max(map(len, found[0]))
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(row + [""] * (width - len(row)) for row in found[0])
    return text.getvalue().encode()


def _header(path: Path, data: bytes, landmark: str) -> tuple[list[str], str, int, int]:
    """The header's cells and separator, its row number, and the offset of the first byte below it."""
    offset = 0
    for number, line in enumerate(islice(io.BytesIO(data), _TITLE_ROWS), 1):
        offset += len(line)
        for separator in _SEPARATORS:
            cells = next(csv.reader([line.decode()], delimiter=separator, skipinitialspace=True), [])
            if sum(map(bool, cells)) > 1 and fold(landmark) in map(fold, cells):
                return cells, separator, number, offset
    raise UserError(
        f"{path} has no header with a column '{landmark}' beside others in its first {_TITLE_ROWS} rows. "
        "Add one; for a dataset, --set data.target=NAME names the column to predict."
    )


def _delimited(path: Path, data: bytes, landmark: str) -> TextTable:
    header, separator, number, offset = _header(path, data, landmark)
    _check_size(path, data.count(b"\n") - number, len(header))
    if not data[offset : offset + 10_000].strip():
        raise UserError(f"{path} has a header and no rows.")
    names = [str(i) for i in range(len(header))]
    ragged: list[pyarrow.csv.InvalidRow] = []
    blank: list[pyarrow.csv.InvalidRow] = []

    def odd_row(row: pyarrow.csv.InvalidRow) -> str:
        (ragged if row.text.strip(f' "{separator}') else blank).append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(pa.py_buffer(data)[offset:]),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=1 << 24),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=odd_row
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    if ragged:
        row = ragged[0]
        raise UserError(
            f"{path}, row {number + row.number}: {row.actual_columns} cells under a header of {len(header)} "
            f"('{row.text[:60]}'). Complete or remove the row, and quote values that contain {separator!r}."
        )
    columns = table.columns
    del table
    return _tidy(path, header, columns, number + 1, [number + row.number for row in blank])


def _tidy(
    path: Path, header: list[str], columns: list[pa.ChunkedArray], first: int, skipped: list[int] | None = None
) -> TextTable:
    _check_size(path, 0, len(header))
    lines = np.setdiff1d(first + np.arange(len(columns[0]) + len(skipped or [])), skipped or [])
    filled = np.zeros(len(lines), bool)
    named: dict[str, pa.ChunkedArray] = {}
    for place, name in enumerate(header, 1):
        column = pc.utf8_trim_whitespace(columns.pop(0))  # Popped, so that only one column is held twice.
        used = pc.not_equal(column, "").to_numpy()
        if name.strip():
            named[" ".join(name.split())] = column
            filled |= used
        elif used.any():
            raise UserError(f"{path}: column {place} has values but no name. Name it or delete it.")
    for name, count in Counter(fold(name) for name in header if name.strip()).items():
        if count > 1:
            raise UserError(f"{path} has {count} columns called '{name}'. Rename or delete one.")
    if not filled.any():
        raise UserError(f"{path} has a header and no rows.")
    if not filled.all():
        named = {name: named.pop(name).filter(filled) for name in list(named)}
    return TextTable(named, lines[filled])
