"""A table of samples to predict, each with any corrections of its own."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.base.errors import UserError, some, unknown
from cbmcore.data.table.column import Column, text_cells
from cbmcore.data.table.features import number_features
from cbmcore.data.table.roles import FEATURE
from cbmcore.data.table.structured import embedded_images
from cbmcore.data.table_formats import read_table, text_of
from cbmcore.data.text_table import Layout, TextTable, is_text
from cbmcore.data.words import canonical, fold
from cbmcore.exporting.predictor import Predictor, Sample

CORRECTION = "correct:"
_USUAL_COLUMNS = {"images": ["image", "path", "file_name", "filename"], "text": ["text"], "features": []}


@dataclass(frozen=True)
class Cases:
    """The rows of a table to predict."""

    samples: list[Sample]
    corrections: dict[str, list[str]]
    """By concept, a cell a sample. An empty one is no correction."""
    carried: dict[str, list[str]]
    """The columns that are neither features nor corrections, such as an id."""
    input_column: str = ""
    """The one of those that holds the texts or the images."""

    def pairs(self, common: dict[str, str]) -> Iterator[tuple[Sample, dict[str, str]]]:
        for row, sample in enumerate(self.samples):
            yield sample, common | {name: cells[row] for name, cells in self.corrections.items() if cells[row]}


def read_cases(path: Path, model: Predictor, column: str | None = None, encoding: str = "utf-8-sig") -> Cases:
    """Only a column called `correct:CONCEPT` corrects, so that a table's own annotations can't do so unnoticed."""
    trained_on = list(model.description.get("input_names") or ())
    usual = [column] if column else trained_on + _USUAL_COLUMNS[model.reads]
    landmarks = usual + [column_of(name) for name in trained_on]
    advice = "" if model.reads == "features" else "--column names the column of paths or texts."
    layout = Layout(landmarks, encoding, least_columns=1, decimal=model.description["decimal"])
    layout = replace(layout, encoding_flag="--encoding ", header_advice=advice)
    if model.reads == "text" and path.suffix.lower() == ".txt":
        lines = [line.strip() for line in text_of(path, layout).split("\n") if line.strip()]
        if not lines or set(map(fold, lines[0].split("\t"))).isdisjoint(map(fold, usual)):
            return Cases(list(lines), {}, {"text": lines}, "text")
    table = read_table(path, layout)
    names = {fold(name): name for name in table.columns}

    corrections, concepts = {}, {fold(name): name for name in model.concept_names}
    for key in [key for key in names if key.startswith(CORRECTION)]:
        if (concept := key.removeprefix(CORRECTION)) not in concepts:
            raise unknown(f"concept in {path.name}:", concept, model.concept_names)
        cells = Column.of(table, names.pop(key))
        texts = np.where(cells.missing, "", np.array(cells.texts, object))
        corrections[concepts[concept]] = texts[cells.codes].tolist()

    samples: list[Sample]
    found = ""
    if model.reads == "features":
        wanted = trained_on or [name for key, name in names.items() if key.startswith(FEATURE)]
        samples = list(_features(path, table, names, wanted, layout.decimal))
    else:
        found = next(names[fold(name)] for name in usual if fold(name) in names)
        if model.reads == "text":
            samples = text_cells(table, found).to_pylist()
        elif is_text(table.columns[found]):
            samples = [path.parent / cell.replace("\\", "/") for cell in table.columns[found].to_pylist()]
        else:
            samples = list(embedded_images(table, found).paths())
    carried = {name: table.columns[name].to_pylist() for name in names.values() if is_text(table.columns[name])}
    return Cases(samples, corrections, carried, found)


def column_of(feature: str) -> str:
    """The column that a feature such as `colour=red` or `embedding[3]` was made from."""
    return re.sub(r"=[^=]*$|\[\d+\]$", "", feature)


def _features(path: Path, table: TextTable, names: dict[str, str], wanted: list[str], decimal: str) -> Array:
    """[N, F], with inf where a cell is no number, or no word that the model knows. Their columns leave `names`."""
    by_column: dict[str, list[str]] = {}
    for feature in wanted:
        by_column.setdefault(feature if fold(feature) in names else column_of(feature), []).append(feature)
    found: dict[str, Array] = {}
    for source, features in by_column.items():
        if (name := names.pop(fold(source), None)) is None:
            continue
        if features[0].startswith(f"{source}="):
            column = replace(Column.of(table, name), unknown=())
            hot = np.array(column.keys)[:, None] == [canonical(feature.rpartition("=")[2]) for feature in features]
            other = np.where(column.missing, np.nan, np.inf)[:, None]
            values = np.where(hot.any(1, keepdims=True), hot, other)[column.codes]
            found |= zip(map(fold, features), values.T, strict=True)
        else:
            found |= {fold(feature): values for feature, values in number_features(table, name, decimal).items()}
    if missing := [feature for feature in wanted if fold(feature) not in found]:
        raise UserError(f"{path} lacks {len(missing)} of the model's features: {some(missing)}.")
    return np.stack([found[fold(feature)] for feature in wanted], 1).astype(np.float32)
