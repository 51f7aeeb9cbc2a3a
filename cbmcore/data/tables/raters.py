"""Several people's labels of one sample, from a table with a row for each rater or from a second labelling."""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow.compute as pc

from cbmcore.config.errors import UserError
from cbmcore.data.dataset import Dataset, Variable
from cbmcore.data.ratings import Ratings, vote
from cbmcore.data.recoding import recoded
from cbmcore.data.tables.assembly import Samples, second_labelling
from cbmcore.data.tables.column import Column, Findings
from cbmcore.data.tables.description import Description
from cbmcore.data.tables.formats.text_table import Places
from cbmcore.data.tables.roles import Roles
from cbmcore.data.tables.variables import read_target, read_variables
from cbmcore.data.words import fold
from cbmcore.runtime.arrays import Array

MAX_RATERS = 100
MAX_ANSWERS = 200_000_000
TABLE_RATER = "(table)"
"""The rater under which the labelling page saves the labels that a table came with. It loses a tie with any person."""
_LAST_LETTER = chr(sys.maxunicode)
_VOTE = "The labels are their vote: the commonest answer, or the median of numbers."


def from_rows_of_raters(rows: Dataset, samples: Array, raters: Column) -> Dataset:
    """Merge a dataset that has a row for each rater into one with a row for each sample.

    `samples` [rows] has the same number for all rows of a sample. A rater's class may be NaN in `rows.ratings`.
    """
    assert rows.ratings is not None
    _, first_rows, samples = np.unique(samples, return_index=True, return_inverse=True)
    for name, values in (("split", rows.split), ("subject", rows.groups)):
        if values is not None:
            _require_one_value(name, values, first_rows[samples], raters.places)

    order = rater_order(samples, raters)
    ratings = Ratings(
        by_sample(rows.ratings.concepts[:, 0], samples, order, len(first_rows)),
        by_sample(rows.ratings.target[:, 0], samples, order, len(first_rows)),
    )
    unlabelled = np.flatnonzero(np.isnan(ratings.target).all(1))
    if unlabelled.size:
        raise UserError(
            f"{raters.places[first_rows[unlabelled[0]]]}: no rater gives this sample's {rows.target.name}, and every "
            f"sample needs a target. {unlabelled.size:,} sample(s) are like it."
        )
    merged = with_vote(rows.take(first_rows), ratings).take(np.argsort(first_rows))
    if len(merged) == len(rows):
        has_hedges = not np.array_equal(rows.ratings.concepts[:, 0], rows.concept_values, equal_nan=True)
        return merged if has_hedges else replace(merged, ratings=None)
    return merged.noting(
        f"{len(rows):,} rows of raters describe {len(merged):,} samples. {_VOTE} A tie goes to the rater whose name "
        "sorts first."
    )


def read_second_labelling(
    samples: Samples, description: Description, root: Path, roles: Roles, first: Dataset
) -> Ratings:
    """Read its answers for each row of `samples`, as the first labelling's were read. What it lacks is unknown."""
    other, keys, key_of_each_row = second_labelling(samples, description, root)
    concepts = np.full((len(other.table), len(first.concepts)), np.nan, np.float32)
    places = {fold(concept.name): j for j, concept in enumerate(first.concepts)}
    for use in roles.concepts:
        name = other.find(use.column)
        cells = use.cells
        if name is None:
            continue
        if fold(use.name) in places:
            cells = cells.model_copy(update={"kind": first.concepts[places[fold(use.name)]].kind})
        column = Column.of(other.table, name, description.decimal)
        for variable, values in read_variables(use.name, column, cells, Findings()):
            j = places.get(fold(variable.name))
            if j is not None:
                concepts[:, j] = recoded(values, variable, first.concepts[j], "the first labelling")

    targets = np.full(len(other.table), np.nan)
    name = other.find(roles.target.column)
    if name:
        column = Column.of(other.table, name, description.decimal)
        cells = roles.target.cells.model_copy(update={"kind": first.target.kind})
        variable, values = read_target(column, cells, Findings(), of_raters=True)
        targets = recoded(values, variable, first.target, "the first labelling")

    rater = other.find(roles.rater or "rater")
    order = rater_order(keys, Column.of(other.table, rater) if rater else None)
    by_key = (by_sample(values, keys, order, key_of_each_row.max() + 1) for values in (concepts, targets))
    return Ratings(*by_key).take(key_of_each_row)


def with_second_labelling(dataset: Dataset, second: Ratings) -> Dataset:
    """Add further people's answers to a dataset, whose own labels then count as those of the first rater."""
    first = dataset.ratings or Ratings(dataset.concept_values[:, None], dataset.labels[:, None])
    everyone = Ratings(np.hstack([first.concepts, second.concepts]), np.hstack([first.target, second.target]))
    has_one_annotator = second.concepts.shape[1] == 1
    second_labels = second.concepts[:, 0] if has_one_annotator else second.concepts
    labelled = (~np.isnan(second.concepts)).any((1, 2)).sum()
    note = f"{labelled:,} samples have a second labelling."
    if not has_one_annotator:
        note += f" {_VOTE} A tie goes to the main table."
    return replace(with_vote(dataset, everyone), second_labels=second_labels).noting(note)


def with_vote(dataset: Dataset, ratings: Ratings) -> Dataset:
    def voted(variable: Variable, answers: Array) -> Array:
        return vote(answers, variable.kind == "continuous")

    values = np.empty_like(dataset.concept_values)
    for j, concept in enumerate(dataset.concepts):
        values[:, j] = voted(concept, ratings.concepts[:, :, j])
    return replace(dataset, concept_values=values, labels=voted(dataset.target, ratings.target), ratings=ratings)


def rater_order(samples: Array, raters: Column | None) -> Array:
    """Number each sample's rows from 0, by their raters' names or else as they come. Refuse a rater who repeats."""
    names = np.arange(len(samples))
    if raters is not None:
        is_blank = np.array(raters.texts) == ""
        if is_blank.any():
            raise raters.error(is_blank, "is empty. Every row needs its rater.")
        sort_keys = pc.if_else(pc.equal(raters.spellings, TABLE_RATER), _LAST_LETTER, pc.utf8_lower(raters.spellings))
        names = pc.rank(sort_keys, tiebreaker="dense").to_numpy()[raters.codes]
    rows = np.lexsort((names, samples))
    repeats = np.flatnonzero((np.diff(samples[rows]) == 0) & (np.diff(names[rows]) == 0))
    if raters is not None and repeats.size:
        earlier = rows[repeats[0]]
        later = rows[repeats[0] + 1]
        raise UserError(
            f"{raters.places[later]}: the rater '{raters.texts[raters.codes[later]]}' has already answered for this "
            f"sample, in {raters.places[earlier]}. Keep one row for each sample and rater. {repeats.size:,} row(s) "
            "repeat an earlier one."
        )
    order = np.empty(len(samples), np.int64)
    order[rows] = np.arange(len(rows)) - np.searchsorted(samples[rows], samples[rows])
    return order


def by_sample(values: Array, samples: Array, order: Array, count: int) -> Array:
    """Lay the rows' values [rows, ...] out as [samples, raters, ...], with NaN where a sample has fewer raters."""
    shape = (count, int(order.max()) + 1, *values.shape[1:])
    if shape[1] > MAX_RATERS or np.prod(shape) > MAX_ANSWERS:
        raise UserError(
            f"A sample has {shape[1]:,} raters. The limits are {MAX_RATERS} raters a sample, and {MAX_ANSWERS:,} for "
            "samples × raters × concepts."
        )
    laid_out = np.full(shape, np.nan, np.float32)
    laid_out[samples, order] = values
    return laid_out


def _require_one_value(name: str, values: Array, first_rows: Array, places: Places) -> None:
    differing = np.flatnonzero(values != values[first_rows])
    if differing.size:
        row = differing[0]
        raise UserError(
            f"{places[row]} has another {name} than {places[first_rows[row]]}, which is the same sample. All rows of "
            f"a sample need one {name}. {differing.size:,} row(s) differ."
        )
