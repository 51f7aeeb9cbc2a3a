"""Mutual information between concepts, and between each concept and the target, in nats.

The counts of all pairs come from one matrix product. A pair is counted over the rows where both values are known.
"""

import numpy as np

from cbmcore.data.dataset import Dataset, Variable
from cbmcore.runtime.arrays import Array

BINS = 8
_CHUNK_CELLS = 1 << 24
_BLOCK = 4096


def discretise(column: Array, variable: Variable, bins: int | None = BINS) -> tuple[Array, int]:
    """Return a column's codes (-1 where unknown) and how many there are. Continuous values fall into quantile bins."""
    known = ~np.isnan(column)
    if variable.kind != "continuous":
        return np.where(known, column, -1).astype(np.int32), max(variable.width, 2)
    edges = np.unique(column[known])
    if bins is not None and len(edges) > bins:
        inner = np.quantile(column[known], np.arange(1, bins) / bins, method="inverted_cdf")
        edges = np.unique([*inner, edges[-1]])
    return np.where(known, np.searchsorted(edges, column), -1).astype(np.int32), max(len(edges), 2)


def mutual_information(dataset: Dataset, rows: Array) -> tuple[Array, Array]:
    """Return I(c_i; y) as [K], and I(c_i; c_j) as [K, K], over the given rows."""
    codes, sizes = _concept_codes(dataset, rows)
    labels, classes = discretise(dataset.labels[rows], dataset.target)
    slots = _Slots(sizes, has_unknown=codes.min(1) < 0)

    with_concepts = np.zeros((slots.rows, slots.rows))
    with_labels = np.zeros((slots.rows, classes))
    step = max(1024, _CHUNK_CELLS // slots.rows)
    for start in range(0, len(rows), step):
        indicators = slots.indicators(codes[:, start : start + step])
        with_concepts += indicators @ indicators.T
        with_labels += [np.bincount(labels[start : start + step], row, classes) for row in indicators]

    label_tables = slots.complete(with_labels)
    pair_tables = slots.complete(slots.complete(with_concepts).T)
    relevance = _from_counts(label_tables, slots.starts, np.array([0]))[:, 0]
    return relevance, _from_counts(pair_tables, slots.starts, slots.starts)


def _concept_codes(dataset: Dataset, rows: Array) -> tuple[Array, Array]:
    """Return each concept's codes [K, N], -1 where unknown, and how many it has [K]."""
    codes = np.empty((len(dataset.concepts), len(rows)), np.int16)
    for start in range(0, len(rows), _BLOCK):  # In blocks, since a transpose of the whole thrashes the cache.
        block = dataset.concept_values[rows[start : start + _BLOCK]].T
        codes[:, start : start + _BLOCK] = np.nan_to_num(block, nan=-1).clip(-1, np.iinfo(np.int16).max)
    sizes = np.array([max(concept.width, 2) for concept in dataset.concepts])
    for j, concept in enumerate(dataset.concepts):
        if concept.kind == "continuous":
            codes[j], sizes[j] = discretise(dataset.concept_values[rows, j], concept)
    return codes, sizes


class _Slots:
    """The layout of the contingency tables, with one slot for each value of each concept.

    The counts of a concept's value 0 follow from the others, so it needs no indicator. That quarters the work for
    binary concepts. Its slot counts the unknown cells instead, if there are any.
    """

    def __init__(self, sizes: Array, has_unknown: Array) -> None:
        self.starts = sizes.cumsum() - sizes
        self.concept = np.repeat(np.arange(len(sizes)), sizes)
        self.code = (np.arange(sizes.sum()) - self.starts[self.concept]).astype(np.int16)
        self.code[self.starts] = -1
        self.counted = np.flatnonzero((self.code > 0) | has_unknown[self.concept])
        self.rows = len(self.counted) + 1

    def indicators(self, codes: Array) -> Array:
        """[rows, N] whether each sample falls in each counted slot, then a row of ones for the totals."""
        indicators = np.ones((self.rows, codes.shape[1]), np.float32)
        np.equal(codes[self.concept[self.counted]], self.code[self.counted, None], out=indicators[:-1])
        return indicators

    def complete(self, counts: Array) -> Array:
        """From counts per indicator [rows, any] to counts per value [slots, any]."""
        full = np.zeros((len(self.concept), counts.shape[1]))
        full[self.counted] = counts[:-1]
        full[self.starts] = counts[-1] - np.add.reduceat(full, self.starts)
        return full


def _from_counts(joint: Array, row_starts: Array, column_starts: Array) -> Array:
    """The mutual information of each block of a matrix made of contingency tables.

    With n the cells of a table, r and c its margins and N its total: N · I = Σ n ln n − Σ r ln r − Σ c ln c + N ln N.
    """

    def sum_rows(cells: Array) -> Array:
        return np.add.reduceat(cells, row_starts, 0)

    def sum_columns(cells: Array) -> Array:
        return np.add.reduceat(cells, column_starts, 1)

    def n_log_n(counts: Array) -> Array:
        return counts * np.log(np.maximum(counts, 1))

    row_margins = sum_columns(joint)
    column_margins = sum_rows(joint)
    total = sum_rows(row_margins)
    nats = sum_rows(sum_columns(n_log_n(joint))) - sum_rows(n_log_n(row_margins)) - sum_columns(n_log_n(column_margins))
    return ((nats + n_log_n(total)) / np.maximum(total, 1)).clip(min=0)
