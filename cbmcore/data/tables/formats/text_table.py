"""A table as named columns of text, whichever format it came in, and finding its header."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cbmcore.config.errors import UserError, some
from cbmcore.data.words import MISSING, NUMBER, fold, truth_value
from cbmcore.runtime.arrays import Array
from cbmcore.store.privacy import private

MAX_ROWS = 5_000_000
MAX_COLUMNS = 20_000
TITLE_ROWS = 30
_ROWS_BELOW_UNITS = 200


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
    """Stripped text, empty where a cell is empty. A Parquet column of lists, records or bytes keeps its type."""
    places: dict[str, Places]
    notes: tuple[str, ...] = ()
    doubts: Mapping[int, str] = field(default_factory=dict)
    """By position, why a row may be no sample. Only a `Layout` that keeps doubtful rows gives any."""

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def take(self, rows: Array) -> Self:
        """Move some rows to a new table, which leaves this one empty. Only one column at a time is held twice."""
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
    decimal: str = "auto"
    """With `comma`, a number that the file holds as a number is written with one, as the text around it is."""
    encoding_flag: str = ""
    """How the command at hand names an encoding, if it can, such as `--encoding `."""
    header_advice: str = ""
    """What to do in that command if no header is found."""
    skip_rows: Sequence[str] | None = None
    """As in a description. Without it, a row that may hold units or totals is refused."""
    keeps_doubtful_rows: bool = False


def check_size(what: object, rows: int, columns: int) -> None:
    if rows > MAX_ROWS or columns > MAX_COLUMNS:
        size = f"{rows:,} rows" if rows > MAX_ROWS else f"{columns:,} columns"
        raise UserError(f"{what} has {size}. The limits are {MAX_ROWS:,} rows and {MAX_COLUMNS:,} columns.")


def either(names: Sequence[str]) -> str:
    return " or ".join(f"'{name}'" for name in names[:4])


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def header_row(rows: list[list[str]], layout: Layout) -> int | None:
    """Return the position of the header, or in a file without one, of the first row of data."""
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


def header_of(rows: list[list[str]], layout: Layout) -> tuple[list[str], int] | None:
    """Return the columns' names, and how many of these rows are above the data."""
    place = header_row(rows, layout)
    if place is None:
        return None
    names = [*layout.columns, *rows[place][len(layout.columns) :]]
    return names, place + (list(map(fold, names)) == list(map(fold, rows[place])))


def missing_header(path: Path, layout: Layout) -> UserError:
    if layout.columns:
        return UserError(
            f"`columns` has {len(layout.columns)} names, but no row at the top of {path} has as many cells."
        )
    return UserError(
        f"{path} has no header with a column {either(layout.landmarks or ['name'])} beside others in its first "
        f"{TITLE_ROWS} rows. {layout.header_advice}".strip()
    )


def is_text(column: pa.ChunkedArray) -> bool:
    return column.type == pa.string()


def _is_row_number(name: str, column: pa.ChunkedArray) -> bool:
    """Whether a column is an index that pandas or R wrote, under no name or as `Unnamed: 0`."""
    if not re.fullmatch(r"|unnamed:0(\.\d+)?", fold(name)):
        return False
    cells = column.filter(pc.not_equal(column, ""))
    return bool(pc.all(pc.utf8_is_digit(cells)).as_py())


def tidy(
    path: Path,
    layout: Layout,
    header: list[str],
    columns: list[pa.ChunkedArray],
    first: int,
    skipped: Sequence[int] = (),
) -> TextTable:
    """Name the columns, and leave out empty rows.

    `first` is the first row's number, and `skipped` has the numbers of the rows that aren't in `columns`.
    """
    check_size(path, len(columns[0]), len(header))
    lines = np.setdiff1d(first + np.arange(len(columns[0]) + len(skipped)), skipped)
    filled = np.zeros(len(lines), bool)
    named: dict[str, pa.ChunkedArray] = {}
    notes: tuple[str, ...] = ()
    for place, name in enumerate(header, 1):
        column = columns.pop(0)  # Popped, so that only one column is held twice.
        if is_text(column):
            column = pc.utf8_trim_whitespace(column)
        used = (pc.not_equal(column, "") if is_text(column) else column.is_valid()).to_numpy()
        if not named and is_text(column) and _is_row_number(name, column):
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
    rows = np.flatnonzero(filled)
    if layout.skip_rows is not None:
        rows = rows[int("first" in layout.skip_rows) : len(rows) - ("last" in layout.skip_rows)]
    if len(rows) < len(filled):
        table = table.take(rows)
    return table if layout.skip_rows is not None else _with_doubts(table, layout)


def _with_doubts(table: TextTable, layout: Layout) -> TextTable:
    columns = list(table.columns.values())
    last = len(table) - 1
    doubts = {0: "units"} if _starts_with_units(columns) else {}
    doubts |= {last: "totals"} if last and _ends_with_totals(columns, last) else {}
    if doubts and not layout.keeps_doubtful_rows:
        rows = " and ".join(f"{next(iter(table.places.values()))[row]} may hold {what}" for row, what in doubts.items())
        ends = ", ".join("last" if row else "first" for row in doubts)
        raise UserError(
            f"{rows}. Delete it, or put `skip_rows: [{ends}]` in a description. If it is a sample, put `skip_rows: []`."
        )
    return replace(table, doubts=doubts)


def _starts_with_units(columns: list[pa.ChunkedArray]) -> bool:
    """Whether the first row has a word above some column of numbers, and no cell like those below it."""
    has_unit = False
    for column in filter(is_text, columns if len(columns[0]) > 2 else ()):
        first, *below = map(fold, column[:_ROWS_BELOW_UNITS].to_pylist())
        if first in MISSING:
            continue
        if first in below or re.match(r"[-+.,]?\d[\d\s.,]*$", first) or truth_value(first) is not None:
            return False
        known = [cell.replace(",", ".") for cell in below if cell not in MISSING]
        has_unit |= len(known) > 1 and all(re.match(NUMBER, cell) for cell in known) and not re.match(r"\W?\d", first)
    return has_unit


def _ends_with_totals(columns: list[pa.ChunkedArray], last: int) -> bool:
    """Whether the last row starts with a word such as Total, which no other row has there."""
    first = next(column for column in columns if column[last].as_py() not in ("", None))
    if not is_text(first) or not re.fullmatch(r"(grand )?totals?:?|sum:?", fold(first[last].as_py())):
        return False
    return pc.sum(pc.equal(first, first[last])).as_py() == 1
