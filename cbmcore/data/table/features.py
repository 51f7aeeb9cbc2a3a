"""From a table's column to input features. Training and `predict` both read them here."""

from dataclasses import replace

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.data.table.column import Column
from cbmcore.data.table.structured import fields_in, structures, vectors_in
from cbmcore.data.text_table import TextTable


def number_features(table: TextTable, name: str, decimal: str) -> dict[str, Array]:
    """One feature [N], or one for each place of a vector. An empty cell is NaN, and one that is no number is inf."""
    if (vectors := vectors_in(table, name)) is not None:
        return {f"{name}[{place}]": values for place, values in enumerate(vectors.T)}
    column = Column.of(table, name, decimal)
    values = structures(column)
    features = {}
    for field, cells in ({name: column} if values is None else fields_in(name, column, values)).items():
        is_bad = ~(np.abs(cells.numbers) < 1e38) & ~cells.missing
        features[field] = np.where(is_bad, np.inf, cells.numbers).astype(np.float32)[cells.codes]
    return features


def word_features(column: Column) -> dict[str, Array]:
    """One feature a category, called `COLUMN=WORD`. They are all NaN where a cell is empty."""
    variable, codes = replace(column, unknown=()).read(column.name, "categorical")
    return {
        f"{column.name}={word}": np.where(np.isnan(codes), np.nan, codes == code).astype(np.float32)
        for code, word in enumerate(variable.values)
    }
