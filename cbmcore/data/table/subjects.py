"""Finding a column that names subjects, such as patients, by its structure.

Such a column has many values, each in a few rows, and rows with one value are more alike than others. A measurement,
such as an age, has that too. But there the rows of neighbouring values are just as alike, so numbers are compared with
their neighbours.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from cbmcore.base.arrays import Array
from cbmcore.data.dataset import Variable
from cbmcore.data.inputs import Inputs, Texts, Vectors
from cbmcore.data.table.column import Column
from cbmcore.data.text_table import TextTable, is_text

_LEAST_VALUES, _MOST_PAIRS, _SCREENED_ROWS = 10, 3000, 2000
_LEAST_Z = 3.5  # One column of noise in 4,000 gets so far.
_ALIKE, _NEARLY_EQUAL = 0.9, 0.35  # The distance within a value, as a share of that between values.


@dataclass(frozen=True)
class Candidate:
    """A column that may name subjects."""

    column: Column
    alike_in: str
    is_plain: bool
    """Whether it can hardly be anything else."""

    def __str__(self) -> str:
        values = (~self.column.missing).sum()
        return f"'{self.column.name}' has {values:,} values, and the rows that share one have alike {self.alike_in}"


def subject_columns(
    table: TextTable, names: Iterable[str], target: Variable, labels: Array, inputs: Inputs | None
) -> list[Candidate]:
    screened = np.arange(0, len(table), len(table) // _SCREENED_ROWS + 1)
    found = []
    for name in names:
        cells = table.columns[name]
        if is_text(cells) and pc.count_distinct(cells.take(screened)).as_py() >= _LEAST_VALUES:
            found.append(_judged(Column.of(table, name, "point"), target, labels, inputs))
    return [candidate for candidate in found if candidate]


def _judged(column: Column, target: Variable, labels: Array, inputs: Inputs | None) -> Candidate | None:
    sizes = column.counts[~column.missing]
    if len(sizes) < max(_LEAST_VALUES, len(target.values) + 1) or sizes.max() == 1 or _holds_fractions(column):
        return None
    is_numeric = not np.isnan(column.numbers[~column.missing]).any()
    has_few_rows = np.median(sizes) <= len(sizes) / 2
    if not (has_few_rows or is_numeric or _is_numbered(column)):
        return None

    rng = np.random.default_rng(0)
    rank = np.argsort(np.argsort(column.numbers if is_numeric else rng.random(len(column.counts))))[column.codes]
    rows = rng.permutation(np.flatnonzero(~column.missing[column.codes]))
    rows = rows[np.argsort(rank[rows], kind="stable")]
    ranks = rank[rows]
    firsts = rng.permutation(np.flatnonzero(ranks[1:] == ranks[:-1]))[:_MOST_PAIRS]
    # Each row is also paired with one of the next value. For words, that is a random other value.
    start = np.searchsorted(ranks, ranks[firsts], side="right") % len(rows)
    others = rng.integers(start, np.searchsorted(ranks, ranks[start], side="right"))
    first, same, other = rows[firsts], rows[firsts + 1], rows[others]

    ratios = {"labels": _ratio(*(_label_distance(labels, target, first, second) for second in (same, other)))}
    if isinstance(inputs, Vectors | Texts):
        ratios["inputs"] = _ratio(*(_input_distance(inputs, first, second) for second in (same, other)))
    if is_numeric and _lies_in_runs(column):  # Ids that were numbered class by class are like their neighbours too.
        strangers = rng.permutation(first)
        ratio = _ratio(*(_label_distance(labels, target, first, second) for second in (same, strangers)))
        ratios["labels"] = min(ratios["labels"], 1 if ratio > _NEARLY_EQUAL else _ALIKE)
    alike_in, ratio = min(ratios.items(), key=lambda item: item[1])
    if ratio > _ALIKE:
        return None
    return Candidate(column, alike_in, is_plain=bool(has_few_rows and ratio <= _NEARLY_EQUAL))


def _holds_fractions(column: Column) -> bool:
    is_fraction = pc.match_substring_regex(column.spellings, r"^[-+−]?\d*[.,]\d*[1-9]\d*([eE][-+]?\d+)?$")
    return pc.sum(is_fraction).as_py() > len(column.spellings) / 10


def _is_numbered(column: Column) -> bool:
    """Whether its values are like `S01`, `S02` and so on."""
    known = [text for text, missing in zip(column.texts, column.missing, strict=True) if not missing]
    return all(re.search(r"\d", text) for text in known)


def _lies_in_runs(column: Column) -> bool:
    """Whether each value's rows stand together."""
    return bool(np.count_nonzero(np.diff(column.codes)) < len(column.counts))


def _label_distance(labels: Array, target: Variable, first: Array, second: Array) -> Array:
    return np.abs(labels[first] - labels[second]) if target.kind == "continuous" else labels[first] != labels[second]


def _input_distance(inputs: Vectors | Texts, first: Array, second: Array) -> Array:
    """The mean squared difference of standardised features, or the share of words that two texts don't share."""
    if isinstance(inputs, Texts):
        words = [[set(text.lower().split()) for text in inputs.values[rows]] for rows in (first, second)]
        return np.array([1 - len(a & b) / len(a | b) for a, b in zip(*words, strict=True)])
    ours, theirs = (np.nan_to_num(inputs.values[rows].astype(float)) for rows in (first, second))
    variance = ours.var(0)
    return ((ours - theirs) ** 2 / np.where(variance > 0, variance, np.inf)).sum(1)


def _ratio(within: Array, between: Array) -> float:
    """The mean distance within values, over that between them. It is 1 unless chance can't explain the gap."""
    gaps = between.astype(float) - within
    if len(gaps) < 5 or gaps.mean() <= _LEAST_Z * max(gaps.std(ddof=1), 0.1 * gaps.mean()) / len(gaps) ** 0.5:
        return 1.0
    return float(within.mean() / between.mean())


def numbers_rows(variable: Variable, values: Array) -> bool:
    """Whether a would-be concept gives each row its own whole number, in order or with hardly a gap."""
    if variable.kind != "continuous" or len(values) < 20 or (values[:1000] % 1 != 0).any():
        return False
    steps = np.diff(values)
    is_dense = np.ptp(values) < 2 * len(values) and len(np.unique(values)) == len(values)
    return bool((steps > 0).all() or is_dense)
