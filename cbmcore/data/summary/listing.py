"""The tables of `describe`: the columns, the classes, and the raters' agreement."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cbmcore.config.errors import some
from cbmcore.data.dataset import SPLITS, Dataset, Variable
from cbmcore.data.inputs import Vectors, inputs_of_type
from cbmcore.data.ratings import compared_samples, krippendorff_alpha
from cbmcore.runtime.arrays import Array


class ColumnFacts(NamedTuple):
    """One row of `describe`'s table of columns."""

    column: str
    role: str
    kind: str = ""
    unknown: str = ""
    values: str = ""


class ClassCounts(NamedTuple):
    """How many samples of one class each split has."""

    name: str
    train: int
    val: int
    test: int


class Agreement(NamedTuple):
    """How well the raters agree on the target or on one concept."""

    variable: str
    samples: int
    """Those with two answers or more."""
    alpha: float
    """Krippendorff's α, to three digits."""


def agreements(dataset: Dataset) -> tuple[Agreement, ...]:
    if dataset.ratings is None:
        return ()
    answers = [dataset.ratings.target, *np.moveaxis(dataset.ratings.concepts, 2, 0)]
    rows = []
    for variable, given in zip((dataset.target, *dataset.concepts), answers, strict=True):
        samples = len(compared_samples(given))
        if samples:
            alpha = krippendorff_alpha(given, variable.kind == "continuous")
            rows.append(Agreement(variable.name, samples, round(alpha, 3)))
    return tuple(rows)


def column_facts(dataset: Dataset) -> tuple[ColumnFacts, ...]:
    rows = [_facts_of(dataset.target, dataset.labels, "target")]
    rows += [_facts_of(concept, dataset.concept_values[:, j], "concept") for j, concept in enumerate(dataset.concepts)]
    rows += [
        _facts_of(nuisance, dataset.nuisance_values[:, j], "nuisance") for j, nuisance in enumerate(dataset.nuisances)
    ]
    for _, vectors in inputs_of_type(dataset.inputs, Vectors):
        if vectors.values.size:
            rows.append(ColumnFacts(f"({vectors.values.shape[1]:,} features)", "input", "continuous"))
    return (*rows, *(ColumnFacts(name, role) for name, role in dataset.other_columns.items()))


def _facts_of(variable: Variable, values: Array, role: str) -> ColumnFacts:
    known = values[~np.isnan(values)]
    if len(known) == 0:
        shown = ""
    elif variable.kind == "continuous":
        shown = f"{known.min():.4g} to {known.max():.4g}"
    else:
        shown = f"yes in {known.mean():.1%}" if variable.kind == "binary" else some(variable.values, 8)
    return ColumnFacts(variable.name, role, variable.kind, f"{1 - len(known) / len(values):.1%}", shown)


def class_counts(dataset: Dataset) -> tuple[ClassCounts, ...]:
    if not dataset.is_classification:
        return ()
    names = dataset.target.values
    counts = [np.bincount(dataset.labels[dataset.rows(split)], minlength=len(names)).tolist() for split in SPLITS]
    return tuple(map(ClassCounts, names, *counts))


def aligned(header: Sequence[str], rows: Sequence[Sequence[object]]) -> list[str]:
    """Lay a table out as lines of text, with an empty line below."""
    if not rows:
        return []
    cells = [["Class" if name == "name" else name.capitalize() for name in header], *([*map(str, row)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells] + [""]
