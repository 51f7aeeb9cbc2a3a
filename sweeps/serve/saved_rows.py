"""Reading the table of labels back, to keep what was mended by hand and the rows of other data."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cbmcore.config.errors import UserError
from cbmcore.data.images.inputs import Region
from cbmcore.data.tables.column import Column
from cbmcore.data.tables.formats.parsers import read_table
from cbmcore.data.tables.formats.text_table import Layout, TextTable
from cbmcore.data.tables.raters import TABLE_RATER
from cbmcore.data.words import canonical, fold
from cbmcore.exporting.cases import read_cases
from cbmcore.exporting.predictor import Predictor
from cbmcore.exporting.preparation import Sample
from sweeps.serve.journal import UNNAMED_RATER, Answer, Sheet, Sheets
from sweeps.serve.pile import RATER, Pile, headers_of, input_cells, input_headers, key_of
from sweeps.serve.questions import LABEL, Question, Questionnaire


@dataclass(frozen=True)
class SavedRow:
    """One row of the table of labels, as it is on disk."""

    key: str
    place: str
    """As `place_of` gives it."""
    rater: str
    inputs: Sheet
    cells: Sheet
    """All other columns, the empty ones included."""


def place_of(sample: Sample, folder: Path) -> str:
    """Name where an image lies, as seen from a folder. Any other sample has no place."""
    if isinstance(sample, Mapping) and any(isinstance(part, Path) for part in sample.values()):
        return " ".join("-" if part is None else place_of(part, folder) or key_of(part) for part in sample.values())
    if isinstance(sample, Region):
        return f"{place_of(sample.path, folder)} {sample.box}"
    return os.path.relpath(sample, folder) if isinstance(sample, Path) else ""


def read_saved_rows(path: Path, model: Predictor, questionnaire: Questionnaire, keys: dict[str, str]) -> list[SavedRow]:
    """Read a table of labels. `keys` has the sample at each place when it was written, since a file may have gone."""
    if len(path.read_bytes().strip().splitlines()) < 2:
        return []
    table = read_table(path, Layout([LABEL], skip_rows=()))
    samples = _samples(path, table, model)
    inputs = set(map(fold, input_headers(model)))
    raters = [""] * len(table)
    columns = {}
    for header, cells in table.columns.items():
        question = questionnaire.of_header(header)
        if fold(header) == RATER:
            raters = cells.to_pylist()
        elif question:
            columns[question.column] = _answers(Column.of(table, header), question)
        elif fold(header) not in inputs:
            columns[header] = cells.to_pylist()

    rows = []
    for row, sample in enumerate(samples):
        place = place_of(sample, path.parent)
        key = keys.get(place) or key_of(sample)
        sheet = {column: cells[row] for column, cells in columns.items()}
        rows.append(SavedRow(key, place, raters[row] or UNNAMED_RATER, input_cells(model, sample, path.parent), sheet))
    return rows


def _samples(path: Path, table: TextTable, model: Predictor) -> Sequence[Sample]:
    headers = {fold(header): header for header in table.columns}
    wanted = input_headers(model)
    lacking = [header for header in wanted if fold(header) not in headers]
    if lacking:
        raise UserError(f"{path} has no column '{lacking[0]}', which this model reads. Give another --labels.")
    if model.reads == "images":  # Its boxes are in the columns that the training table had.
        return read_cases(path, model, wanted[0]).samples
    by_part: dict[str, list[Any]] = {}
    for part in model.preparer.parts:
        columns = [Column.of(table, headers[fold(header)]) for header in headers_of(model, part)]
        if part.reads == "features":
            by_part[part.name] = list(np.stack([column.read(column.name, "continuous")[1] for column in columns], 1))
        else:
            cells = [columns[0].texts[code] or None for code in columns[0].codes]
            by_part[part.name] = cells if part.reads == "text" else [cell and path.parent / cell for cell in cells]
    if model.reads != "several":
        return by_part[""]
    return [dict(zip(by_part, row, strict=True)) for row in zip(*by_part.values(), strict=True)]


def _answers(column: Column, question: Question) -> list[str]:
    """Return a column's cells as the page spells them, whichever way a spreadsheet has saved them."""
    texts = [question.spelling(text) for text in column.texts]
    if question.variable.kind == "continuous":
        for place in np.flatnonzero(np.isfinite(column.numbers)):
            texts[place] = texts[place].replace(",", ".").replace("−", "-")
    return [texts[code] for code in column.codes]


def mends(rows: list[SavedRow], pile: Pile, written: list[Sheets], may_erase: bool) -> Iterator[Answer]:
    """Yield each cell that differs from what was written, as an answer of its row's rater.

    Args:
        rows: The table as it is now.
        pile: The data at hand.
        written: The answers as they stood when the table was written; several, if that isn't sure.
        may_erase: Whether an empty cell is a mend too.
    """
    for row in rows:
        before_answers = _without_answers(row, pile)
        versions = [before_answers | sheets.get(row.key, {}).get(row.rater, {}) for sheets in written]
        for column, cell in row.cells.items():
            before = [version.get(column, "") for version in versions]
            is_same = cell in before or (bool(cell) and canonical(cell) in map(canonical, before))
            if not is_same and (cell or may_erase):
                yield Answer(row.key, row.rater, column, cell)


def _without_answers(row: SavedRow, pile: Pile) -> Sheet:
    if row.key not in pile:
        return {}
    own = pile.own_sheets(row.key)
    # A table without raters had the data's own labels and the person's answers in one row.
    merged = own.get(TABLE_RATER, {}) if row.rater == UNNAMED_RATER else {}
    return pile.cells(row.key) | merged | own.get(row.rater, {})
