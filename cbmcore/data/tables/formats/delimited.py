"""Parsing a CSV or TSV file with pyarrow: finding its separator and header, and refusing a quote that swallows rows."""

import re
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from cbmcore.config.errors import UserError
from cbmcore.data.tables.formats.text_table import (
    TITLE_ROWS,
    Layout,
    TextTable,
    check_size,
    header_of,
    missing_header,
    tidy,
)
from cbmcore.store.spreadsheets import DEFUSED

_SEPARATORS = ",;\t|"
_QUOTED = rb'"(?:[^"]|"")*+"'


@dataclass(frozen=True)
class _Header:
    """A file's header, and where its data starts."""

    names: list[str]
    separator: str
    rows_above_data: int
    bytes_above_data: int


def read_delimited(path: Path, data: bytes, layout: Layout) -> TextTable:
    """Parse a CSV or TSV file. `data` is UTF-8, with plain line ends."""
    if layout.columns and not re.search(f"[{_SEPARATORS}]".encode(), data[:100_000]):
        data = b"\n".join(b",".join(line.split()) for line in data.splitlines())  # Columns set apart by spaces.
    top = b"\n".join(data.split(b"\n", 10 * TITLE_ROWS)[: 10 * TITLE_ROWS])  # A cell may hold line breaks.
    candidates = (_header(top, separator, layout) for separator in _SEPARATORS)
    headers = [header for header in candidates if header]
    if not headers:
        raise missing_header(path, layout)
    header = max(headers, key=lambda found: (-found.rows_above_data if layout.landmarks else 0, len(found.names)))
    above = header.rows_above_data
    separator = header.separator
    width = len(header.names)
    data = _with_quotes_first(data, separator)
    body = pa.py_buffer(data)[header.bytes_above_data :]
    lines = data.count(b"\n", header.bytes_above_data) + (not data.endswith(b"\n"))
    check_size(path, lines, width)
    if not body[:10_000].to_pybytes().strip():
        raise UserError(f"{path} has a header and no rows.")

    columns, odd_rows = _parse(body, separator, width)
    if len(columns[0]) + len(odd_rows) < lines:
        _refuse_open_quotes(path, body.to_pybytes(), header)
    for row in odd_rows:
        if row.text.strip(f' "{separator}'):
            raise UserError(
                f"{path}, row {above + row.number}: {row.actual_columns} cells under a header of {width} "
                f"('{row.text[:60]}'). Complete or remove the row, and quote values that contain {separator!r}."
            )
    names = header.names
    if re.search(rb"'[=+\-@]", data):
        names = [re.sub(DEFUSED, r"\1", name) for name in names]
        columns = [pc.replace_substring_regex(column, DEFUSED, r"\1") for column in columns]
    return tidy(path, layout, names, columns, above + 1, [above + row.number for row in odd_rows])


def _parse(data: pa.Buffer, separator: str, width: int) -> tuple[list[pa.ChunkedArray], list[pyarrow.csv.InvalidRow]]:
    """Return the columns of the rows that have `width` cells, and the other rows."""
    names = list(map(str, range(width)))
    odd_rows: list[pyarrow.csv.InvalidRow] = []

    def skip(row: pyarrow.csv.InvalidRow) -> str:
        odd_rows.append(row)
        return "skip"

    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=min(1 << 24, data.size + 1)),
        pyarrow.csv.ParseOptions(
            delimiter=separator, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=skip
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    return table.columns, odd_rows


def _header(top: bytes, separator: str, layout: Layout) -> _Header | None:
    """Find the header under one separator. Rows above it may have any width, so each is parsed alone."""
    top = _with_quotes_first(top, separator)
    mark = re.escape(separator.encode())
    cell = rb"(?:%s)?+[^\n%s]*+" % (_QUOTED, mark)
    texts = [found[0] for found in islice(re.finditer(rb"%s(?:%s%s)*+\n?" % (cell, mark, cell), top), TITLE_ROWS)]
    found = header_of([_cells(text, separator) for text in texts], layout)
    return found and _Header(found[0], separator, found[1], sum(map(len, texts[: found[1]])))


def _cells(row: bytes, separator: str) -> list[str]:
    if b'"' not in row:
        return row.decode().rstrip("\n").split(separator)
    data = pa.py_buffer(row + b"\n")
    columns, odd_rows = _parse(data, separator, 1)
    if odd_rows:
        columns, _ = _parse(data, separator, odd_rows[0].actual_columns)
    return [column[0].as_py() for column in columns if len(column)]


def _with_quotes_first(data: bytes, separator: str) -> bytes:
    """Drop the spaces between a separator and an opening quote, which would make the quote part of the cell."""
    mark = re.escape(separator.encode())
    if not re.search(rb'%s +"' % mark, data):
        return data
    return re.sub(rb"(?<![^\n%s]) *(%s)" % (mark, _QUOTED), rb"\1", data)


def _refuse_open_quotes(path: Path, body: bytes, header: _Header) -> None:
    """Refuse a quote that isn't closed at the end of its cell, or whose cell holds what look like whole rows."""
    separator = header.separator.encode()
    breaks_in_cells = 0
    mark = re.escape(separator)
    for cell in re.finditer(rb'(?<![^\n%s])"((?:[^"]|"")*+)(" *(?![^\n%s]))?' % (mark, mark), body):
        first, *lines = cell[1].split(b"\n")
        whole_rows = [line for line in lines if line.count(separator) == len(header.names) - 1 > 1]
        has_rows = len(whole_rows) == len(lines) and not any(separator + b" " in line for line in whole_rows)
        if lines and (not cell[2] or has_rows):
            row = header.rows_above_data + 1 + body.count(b"\n", 0, cell.start()) - breaks_in_cells
            raise UserError(
                f"{path}, row {row}: the quote before '{first.decode()[:40]}' isn't closed in its cell, so that cell "
                'would swallow the rows below. Close the quote or remove it. Inside a quoted cell, write a quote as "".'
            )
        breaks_in_cells += len(lines)
