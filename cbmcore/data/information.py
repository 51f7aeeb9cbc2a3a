"""Mutual information between concepts, and between each concept and the target, in nats.

All counts come from one matrix product. A pair is counted over the rows where both values are known.
"""

import numpy as np
import scipy  # Its submodules load on first use.

from cbmcore.base.arrays import Array
from cbmcore.data.dataset import Dataset, Variable

BINS = 8
_CHUNK_CELLS = 1 << 24


def discretise(column: Array, variable: Variable, bins: int | None = BINS) -> tuple[Array, int]:
    """Codes from 0 (-1 where unknown) and their number. Continuous values fall into quantile bins."""
    known = ~np.isnan(column)
    if variable.kind != "continuous":
        return np.where(known, column, -1).astype(np.int32), max(variable.width, 2)
    edges = np.unique(column[known])
    if bins is not None and len(edges) > bins:
        inner = np.quantile(column[known], np.arange(1, bins) / bins, method="inverted_cdf")
        edges = np.unique([*inner, edges[-1]])
    return np.where(known, np.searchsorted(edges, column), -1).astype(np.int32), max(len(edges), 2)


def mutual_information(dataset: Dataset, rows: Array) -> tuple[Array, Array]:
    """I(c_i; y) as [K], and I(c_i; c_j) as [K, K], over the given rows."""
    columns = np.empty((len(dataset.concepts), len(rows)), np.int16)
    for start in range(0, len(rows), 4096):  # In blocks, since a transpose of the whole thrashes the cache.
        block = dataset.concept_values[rows[start : start + 4096]].T
        columns[:, start : start + 4096] = np.nan_to_num(block, nan=-1).clip(-1, 30000)
    sizes = np.array([max(concept.width, 2) for concept in dataset.concepts])
    for j, concept in enumerate(dataset.concepts):
        if concept.kind == "continuous":
            columns[j], sizes[j] = discretise(dataset.concept_values[rows, j], concept)
    labels, classes = discretise(dataset.labels[rows], dataset.target)

    # Value 0 of a concept gets no indicator: its counts follow from the others. That quarters the work.
    owner = np.repeat(np.arange(len(sizes)), sizes)
    starts = sizes.cumsum() - sizes
    value = (np.arange(len(owner)) - starts[owner]).astype(np.int16)
    value[starts] = -1
    counted = np.flatnonzero((value > 0) | (columns.min(1) < 0)[owner])
    pairs, with_labels = np.zeros((len(counted) + 1,) * 2), np.zeros((len(counted) + 1, classes))
    step = max(1024, _CHUNK_CELLS // len(counted))
    for start in range(0, len(rows), step):
        part = labels[start : start + step]
        indicators = np.ones((len(counted) + 1, len(part)), np.float32)
        np.equal(columns[owner[counted], start : start + step], value[counted, None], out=indicators[:-1])
        pairs += indicators @ indicators.T
        with_labels += indicators @ scipy.sparse.csr_array(
            (np.ones(len(part), "f4"), (np.arange(len(part)), part)), (len(part), classes)
        )

    def complete(counts: Array) -> Array:
        full = np.zeros((len(owner), counts.shape[1]))
        full[counted] = counts[:-1]
        full[starts] = counts[-1] - np.add.reduceat(full, starts)
        return full

    relevance = _from_counts(complete(with_labels), starts, np.array([0]))[:, 0]
    return relevance, _from_counts(complete(complete(pairs).T), starts, starts)


def _from_counts(joint: Array, row_starts: Array, column_starts: Array) -> Array:
    """The mutual information of each block of a matrix made of contingency tables."""

    def down(cells: Array) -> Array:
        return np.add.reduceat(cells, row_starts, 0)

    def across(cells: Array) -> Array:
        return np.add.reduceat(cells, column_starts, 1)

    rows, columns, total = across(joint), down(joint), down(across(joint))
    xlogy = scipy.special.xlogy
    nats = down(across(xlogy(joint, joint))) - down(xlogy(rows, rows)) - across(xlogy(columns, columns))
    return ((nats + xlogy(total, total)) / np.maximum(total, 1)).clip(min=0)
