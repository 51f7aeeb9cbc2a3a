"""A table of samples to predict, each with any corrections of its own."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, some, unknown
from cbmcore.data.table.column import Column
from cbmcore.data.table.roles import FEATURE
from cbmcore.data.text_table import Layout, TextTable, read_table
from cbmcore.data.words import canonical, fold
from cbmcore.exporting.predictor import Predictor, Sample

CORRECTION = "correct:"
_USUAL_COLUMNS = {"images": ["image", "path"], "text": ["text"], "features": []}


@dataclass(frozen=True)
class Cases:
    """The rows of a table to predict."""

    samples: list[Sample]
    corrections: dict[str, list[str]]
    """By concept, a cell a sample. An empty one is no correction."""
    carried: dict[str, list[str]]
    """The columns that are neither features nor corrections, such as an id."""

    def pairs(self, common: dict[str, str]) -> Iterator[tuple[Sample, dict[str, str]]]:
        for row, sample in enumerate(self.samples):
            yield sample, common | {name: cells[row] for name, cells in self.corrections.items() if cells[row]}


def read_cases(path: Path, model: Predictor, column: str | None = None) -> Cases:
    """Only a column called `correct:CONCEPT` corrects, so that a table's own annotations can't do so unnoticed."""
    trained_on = list(model.description.get("input_names") or ())
    usual = [column] if column else trained_on + _USUAL_COLUMNS[model.reads]
    landmarks = usual + [name.rpartition("=")[0] for name in trained_on if "=" in name]
    table = read_table(path, Layout(landmarks, least_columns=1))
    names = {fold(name): name for name in table.columns}

    corrections, concepts = {}, {fold(name): name for name in model.concept_names}
    for key in [key for key in names if key.startswith(CORRECTION)]:
        if (concept := key.removeprefix(CORRECTION)) not in concepts:
            raise unknown(f"concept in {path.name}:", concept, model.concept_names)
        cells = Column.of(table, names.pop(key))
        texts = np.where(cells.missing, "", np.array(cells.texts, object))
        corrections[concepts[concept]] = texts[cells.codes].tolist()

    samples: list[Sample]
    if model.reads == "features":
        wanted = trained_on or [name for key, name in names.items() if key.startswith(FEATURE)]
        samples = list(_features(path, table, names, wanted))
    else:
        found = next(names[fold(name)] for name in usual if fold(name) in names)
        cells_of_input = table.columns[found].to_pylist()
        samples = (
            cells_of_input if model.reads == "text" else [path.parent / c.replace("\\", "/") for c in cells_of_input]
        )
    return Cases(samples, corrections, {name: table.columns[name].to_pylist() for name in names.values()})


def _features(path: Path, table: TextTable, names: dict[str, str], wanted: list[str]) -> Array:
    """[N, F], with NaN where a cell is no number, or no word that the model knows. Their columns leave `names`."""
    sources = [name if fold(name) in names else name.rpartition("=")[0] for name in wanted]
    if missing := [name for name, source in zip(wanted, sources, strict=True) if fold(source) not in names]:
        raise UserError(f"{path} lacks {len(missing)} of the model's features: {some(missing)}.")
    values = np.empty((len(table), len(wanted)), np.float32)
    for source in dict.fromkeys(sources):
        column = Column.of(table, names.pop(fold(source)))
        features = [j for j, name in enumerate(sources) if name == source]
        if wanted[features[0]] == source:
            values[:, features[0]] = column.numbers[column.codes]
        else:
            hot = np.array(column.keys)[:, None] == [canonical(wanted[j].rpartition("=")[2]) for j in features]
            values[:, features] = np.where(hot.any(1, keepdims=True), hot, np.nan)[column.codes]
    return values
