"""Reading a CSV, TSV, xlsx, Parquet or JSON file into named columns of text."""

import csv
import io
import json
import re
import zipfile
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, some, unknown
from cbmcore.base.privacy import private
from cbmcore.data import table_files
from cbmcore.data.words import fold

MAX_ROWS = 5_000_000
MAX_COLUMNS = 20_000
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 30


@dataclass(frozen=True, eq=False)
class Places:
    """Where each sample's cell came from."""

    files: tuple[str, ...]
    file: Array
    """[N] an index into `files`."""
    lines: Array
    """[N] the row of that file, as a spreadsheet numbers it."""

    def __getitem__(self, row: int) -> str:
        return f"{self.files[self.file[row]]}: Row {self.lines[row]}"


@dataclass(frozen=True)
class TextTable:
    """A table whose cells are text, with the file and row that each came from."""

    columns: dict[str, pa.ChunkedArray]
    """Stripped text, empty where a cell is empty."""
    places: dict[str, Places]
    notes: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, rows: Array) -> Self:
        """The columns move to the new table one by one, so that only one is held twice. This table is spent."""
        moved = {
            places: Places(places.files, places.file[rows], places.lines[rows]) for places in set(self.places.values())
        }
        columns = {name: self.columns.pop(name).take(rows) for name in list(self.columns)}
        return type(self)(columns, {name: moved[places] for name, places in self.places.items()}, self.notes)


@dataclass(frozen=True)
class Layout:
    """What is known of a file beforehand."""

    landmarks: Sequence[str] = ()
    """The header is the first row with one of these cells. Without any, it is the first of the fullest rows."""
    encoding: str = "utf-8-sig"
    sheet: str | None = None
    columns: Sequence[str] = ()
    """The names, for a file without a header."""
    least_columns: int = 2


def read_table(path: Path, layout: Layout) -> TextTable:
    """Rows above the header, and empty rows, are skipped."""
    try:
        match table_files.format_of(path):
            case ".parquet":
                return _parquet(path)
            case ".xlsx":
                return _workbook(path, layout)
            case ".json" | ".jsonl":
                return _records(path, _text(path, layout.encoding))
        return _delimited(path, _text(path, layout.encoding).encode(), layout)
    except (pa.ArrowException, OSError, zipfile.BadZipFile, csv.Error, KeyError, json.JSONDecodeError) as error:
        raise UserError(f"{path} can't be read as a table: {error}") from None


def check_size(what: object, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        size = f"{rows:,} rows" if rows > MAX_ROWS else f"{columns:,} columns"
        raise UserError(f"{what} has {size}. The limits are {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns.")


def _text(path: Path, encoding: str) -> str:
    lines = 0
    for chunk in table_files.chunks(path):  # A first pass keeps nothing, so that a refusal costs no memory.
        check_size(f"The start of {path}", (lines := lines + chunk.count(b"\n")) - _TITLE_ROWS, 0)
    try:
        return io.TextIOWrapper(io.BytesIO(b"".join(table_files.chunks(path))), encoding).read()
    except (UnicodeError, LookupError) as error:
        fix = "Save it as 'CSV UTF-8', or name its encoding with --set data.encoding=cp1252."
        raise UserError(f"{path} can't be read as text ({error}). {fix}") from None


def _parquet(path: Path) -> TextTable:
    facts = pyarrow.parquet.read_metadata(path)
    check_size(path, facts.num_rows, facts.num_columns)
    table_files.check_bytes(path, sum(facts.row_group(i).total_byte_size for i in range(facts.num_row_groups)))
    table = pyarrow.parquet.read_table(path)
    kept = [i for i, name in enumerate(table.column_names) if not name.startswith("__index_level_")]
    columns = [pc.fill_null(table.column(i).cast(pa.string()), "") for i in kept]
    return _tidy(path, [table.column_names[i] for i in kept], columns, 1)


def _records(path: Path, text: str) -> TextTable:
    """A list of objects, or one object a line. Numbers keep their spelling, and nested values become JSON text."""

    def as_cell(value: Any) -> str:
        return value if isinstance(value, str) else "" if value is None else json.dumps(value)

    if not text.lstrip().startswith("["):
        text = f"[{','.join(filter(str.strip, text.split(chr(10))))}]"
    records = json.loads(text, parse_int=str, parse_float=str)
    if not records or not all(isinstance(record, dict) for record in records):
        raise UserError(f"{path} must hold one object for each row.")
    names = list(dict.fromkeys(name for record in records for name in record))
    columns = [pa.chunked_array([[as_cell(record.get(name)) for record in records]]) for name in names]
    return _tidy(path, names, columns, 1)


def _workbook(path: Path, layout: Layout) -> TextTable:
    sheets = table_files.sheets(path)
    notes: tuple[str, ...] = ()
    if layout.sheet is not None:
        chosen = [name for name in sheets if fold(name) == fold(layout.sheet)]
        if not chosen:
            raise unknown(f"sheet of {path}:", layout.sheet, sheets)
    else:
        places = {name: _header_row(rows[:_TITLE_ROWS], layout) for name, rows in sheets.items()}
        headers = {name: sheets[name][place] for name, place in places.items() if place is not None}
        chosen = [name for name in headers if not _is_key(sheets[name], [h for n, h in headers.items() if n != name])]
        if len(chosen) != 1:
            have = f"a column {_either(layout.landmarks)}" if layout.landmarks else "a table"
            raise UserError(f"{len(chosen)} sheets of {path} have {have}. Name one with `sheet:` in a description.")
        if len(sheets) > 1:
            notes = (f"Of {len(sheets)} sheets, {private(repr(chosen[0]))} was read. `sheet:` names another.",)
    rows, text = sheets[chosen[0]], io.StringIO()
    width = max(map(len, rows), default=0)
    csv.writer(text, lineterminator="\n").writerows(row + [""] * (width - len(row)) for row in rows)
    table = _delimited(path, text.getvalue().encode(), layout)
    return TextTable(table.columns, table.places, notes + table.notes)


def _is_key(rows: list[list[str]], other_headers: list[list[str]]) -> bool:
    """Whether a sheet lists another sheet's columns, one below the other."""
    for place in range(max(map(len, rows[:_TITLE_ROWS]))):
        cells = {fold(row[place]) for row in rows[:MAX_COLUMNS] if place < len(row)} - {""}
        if any(len(cells & set(map(fold, header))) > 1 for header in other_headers):
            return True
    return False


def _either(names: Sequence[str]) -> str:
    return " or ".join(f"'{name}'" for name in names)


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _header_row(rows: list[list[str]], layout: Layout) -> int | None:
    """In a file without a header, the first row of data."""
    landmarks = set(map(fold, layout.landmarks))
    # A header may have one empty cell more than a row, above an index.
    fullest = max(map(_filled, rows), default=0) - 1
    for place, row in enumerate(rows):
        if layout.columns:
            fits = len(row) >= len(layout.columns) > 0 and _filled(row) > 1 and not _filled(row[len(layout.columns) :])
        else:
            fits = _filled(row) >= layout.least_columns and bool(
                landmarks & set(map(fold, row)) if landmarks else _filled(row) >= fullest
            )
        if fits:
            return place
    return None


@dataclass(frozen=True)
class _Header:
    """A CSV file's header, and where its data starts."""

    cells: list[str]
    separator: str
    rows_above_data: int
    bytes_above_data: int


def _header(path: Path, data: bytes, layout: Layout) -> _Header:
    lines = list(islice(io.BytesIO(data), 10 * _TITLE_ROWS))  # A cell may hold line breaks.
    ends = np.cumsum([0, *map(len, lines)])
    found = []
    for separator in _SEPARATORS:
        reader = csv.reader(map(bytes.decode, lines), delimiter=separator, skipinitialspace=True)
        rows, lines_read = [], [0]
        with suppress(csv.Error):  # Under the wrong separator, a quote may never close.
            for row in islice(reader, _TITLE_ROWS):
                rows.append(row)
                lines_read.append(reader.line_num)
        if (place := _header_row(rows, layout)) is None:
            continue
        cells = [*layout.columns, *rows[place][len(layout.columns) :]]
        above = place + (list(map(fold, cells)) == list(map(fold, rows[place])))
        found.append(_Header(cells, separator, above, int(ends[lines_read[above]])))
    if found:
        return max(found, key=lambda header: (-header.rows_above_data if layout.landmarks else 0, len(header.cells)))
    if layout.columns:
        raise UserError(
            f"`columns` has {len(layout.columns)} names, but no row at the top of {path} has as many cells."
        )
    raise UserError(
        f"{path} has no header with a column {_either(layout.landmarks or ['name'])} beside others in its first "
        f"{_TITLE_ROWS} rows. --set data.target=NAME names the column to predict, and `columns:` in a description "
        "names the columns of a file without a header."
    )


def _delimited(path: Path, data: bytes, layout: Layout) -> TextTable:
    if layout.columns and not re.search(f"[{_SEPARATORS}]".encode(), data[:100_000]):
        data = b"\n".join(b",".join(line.split()) for line in data.splitlines())  # Columns set apart by spaces.
    header = _header(path, data, layout)
    number, offset, separator = header.rows_above_data, header.bytes_above_data, header.separator
    check_size(path, data.count(b"\n") - number, len(header.cells))
    if not data[offset : offset + 10_000].strip():
        raise UserError(f"{path} has a header and no rows.")
    names = [str(i) for i in range(len(header.cells))]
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
            f"{path}, row {number + row.number}: {row.actual_columns} cells under a header of {len(names)} "
            f"('{row.text[:60]}'). Complete or remove the row, and quote values that contain {separator!r}."
        )
    columns = table.columns
    del table
    return _tidy(path, header.cells, columns, number + 1, [number + row.number for row in blank])


def _is_row_number(name: str, column: pa.ChunkedArray) -> bool:
    """pandas and R write their index under no name, and pandas reads that back as `Unnamed: 0`."""
    if not re.fullmatch(r"|unnamed:0(\.\d+)?", fold(name)):
        return False
    cells = column.filter(pc.not_equal(column, ""))
    return bool(pc.all(pc.utf8_is_digit(cells)).as_py())


def _tidy(
    path: Path, header: list[str], columns: list[pa.ChunkedArray], first: int, skipped: Sequence[int] = ()
) -> TextTable:
    check_size(path, len(columns[0]), len(header))
    lines = np.setdiff1d(first + np.arange(len(columns[0]) + len(skipped)), skipped)
    filled = np.zeros(len(lines), bool)
    named: dict[str, pa.ChunkedArray] = {}
    notes: tuple[str, ...] = ()
    for place, name in enumerate(header, 1):
        column = pc.utf8_trim_whitespace(columns.pop(0))  # Popped, so that only one column is held twice.
        used = pc.not_equal(column, "").to_numpy()
        if not named and _is_row_number(name, column):
            notes = (
                f"The first column of {private(path.name)} only numbers rows, and was skipped. Name it to keep it.",
            )
        elif name.strip():
            named[" ".join(name.split())] = column
            filled |= used
        elif used.any():
            raise UserError(f"{path}: column {place} has values but no name. Name it or delete it.")
    repeated = {name: count for name, count in Counter(map(fold, header)).items() if name and count > 1}
    if repeated:
        which = some(f"{count} columns called '{name}'" for name, count in repeated.items())
        raise UserError(f"{path} has {which}. Rename or delete one.")
    if not filled.any():
        raise UserError(f"{path} has a header and no rows.")
    table = TextTable(named, dict.fromkeys(named, Places((path.name,), np.zeros(len(lines), np.int8), lines)), notes)
    return table if filled.all() else table.take(np.flatnonzero(filled))
