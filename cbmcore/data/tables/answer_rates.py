"""The table `answer_rates` of a description: how often people say yes, by class and concept."""

from collections.abc import Collection

import numpy as np

from cbmcore.config.errors import UserError, some, unknown
from cbmcore.data.dataset import Dataset
from cbmcore.data.tables.column import Column
from cbmcore.data.tables.description import AnswerRates
from cbmcore.data.tables.formats.text_table import TextTable
from cbmcore.data.words import canonical, fold
from cbmcore.runtime.arrays import Array


def read_answer_rates(
    table: TextTable, keys: AnswerRates, dataset: Dataset, decimal: str, left_out: Collection[str]
) -> Array:
    """Return the rates [C, K] as fractions, with NaN where the table gives none.

    `left_out` names the classes and columns that the main table has and the dataset doesn't use. They may have rates.
    """
    if not dataset.is_classification:
        raise UserError(f"`answer_rates` has a row for each class, and the target '{dataset.target.name}' is a number.")
    names = {fold(name): name for name in table.columns}
    unused = set(map(canonical, left_out))
    classes = Column.of(table, names.pop(fold(dataset.target.name)))
    rows = _row_of_each_class(classes, dataset.target.values, unused)

    positions = {fold(concept.name): j for j, concept in enumerate(dataset.concepts)}
    rates = np.full((len(rows), len(dataset.concepts)), np.nan, np.float32)
    for key, name in names.items():
        if key not in positions:
            if canonical(name) in unused:
                continue
            raise unknown(f"concept in the header of {keys.table}:", name, [c.name for c in dataset.concepts])
        if dataset.concepts[positions[key]].kind != "binary":
            raise UserError(f"{keys.table}: '{name}' isn't a binary concept, so it has no rate of yes. Leave it out.")
        rates[:, positions[key]] = _fractions(Column.of(table, name, decimal), keys.unit)[rows]
    if np.isnan(rates).all():
        raise UserError(f"{keys.table} gives no rate for any concept in use.")
    return rates


def _row_of_each_class(column: Column, classes: tuple[str, ...], unused: set[str]) -> Array:
    exact = {name: place for place, name in enumerate(classes)}
    alike = {canonical(name): place for place, name in enumerate(classes)}
    places = np.array([exact.get(text, alike.get(canonical(text), -1)) for text in column.texts])
    is_unknown = (places < 0) & np.array([key not in unused for key in column.keys])
    if is_unknown.any():
        raise column.error(is_unknown, f"is no class of the data. The classes are: {some(classes, 10)}.")
    of_rows = places[column.codes]
    counts = np.bincount(of_rows[of_rows >= 0], minlength=len(classes))
    if (counts > 1).any():
        raise column.error(places == counts.argmax(), "has several rows. Keep one for each class.")
    if (counts == 0).any():
        lacking = [classes[place] for place in np.flatnonzero(counts == 0)]
        raise UserError(f"{column.places.files[0]} has no row for {len(lacking)} class(es): {some(lacking)}.")
    return np.argsort(of_rows)[-len(classes) :]


def _fractions(column: Column, unit: str) -> Array:
    """Read one concept's rates [rows]. An empty cell gives NaN."""
    if unit == "percent":
        column = column.respelt([text.removesuffix("%").strip() for text in column.texts])
    most = 100 if unit == "percent" else 1
    is_bad = ~((column.numbers >= 0) & (column.numbers <= most)) & ~column.missing
    if is_bad.any():
        fix = "" if unit == "percent" else " For percentages, write `answer_rates: {table: FILE, unit: percent}`."
        raise column.error(is_bad, f"is no rate from 0 to {most}.{fix}")
    return column.numbers[column.codes] / most
