"""The best that true concepts allow."""

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.data.dataset import Dataset
from cbmcore.data.information import discretise


def concept_ceiling(dataset: Dataset, order: Array, rows: Array) -> Array:
    """[len(order) + 1] the accuracy on `rows` of a lookup table on the first k true concepts; R² if continuous.

    The table holds each pattern's most common class (or mean) on train. A pattern unseen on train falls back to
    its longest seen prefix. That is exact where patterns repeat, as with class-level concepts, and an
    underestimate where nearly every sample has its own.
    """
    train = dataset.rows("train")
    everything, count = np.concatenate([train, rows]), len(train)
    labels, truth = dataset.labels[train], dataset.labels[rows]
    pattern, answer = np.zeros(len(everything), np.int64), np.zeros(len(rows))
    open_rows = np.arange(len(everything))  # Rows whose pattern still joins train samples with scored ones.
    curve = []
    for k in range(len(order) + 1):
        if k and len(open_rows):
            column = dataset.concept_values[everything[open_rows], order[k - 1]]
            codes, size = discretise(column, dataset.concepts[order[k - 1]])
            pattern = np.unique(pattern * (size + 1) + codes + 1, return_inverse=True)[1]
        learnt = open_rows < count
        sizes, asked = (np.bincount(pattern[part], minlength=len(pattern) + 1) for part in (learnt, ~learnt))
        live = (sizes * asked > 0)[pattern]
        open_rows, pattern, learnt = open_rows[live], pattern[live], learnt[live]
        if len(open_rows):
            seen = labels[open_rows[learnt]]
            if dataset.is_classification:
                table = _most_common(pattern[learnt], seen)
            else:
                table = np.bincount(pattern[learnt], seen, len(sizes)) / np.maximum(sizes, 1)
            answer[open_rows[~learnt] - count] = table[pattern[~learnt]]
        curve.append(
            np.mean(answer == truth) if dataset.is_classification else 1 - np.mean((answer - truth) ** 2) / truth.var()
        )
    return np.array(curve)


def _most_common(groups: Array, labels: Array) -> Array:
    classes = labels.max() + 1
    pairs, counts = np.unique(groups * classes + labels, return_counts=True)
    best = np.zeros(groups.max() + 1, np.int64)
    np.maximum.at(best, pairs // classes, counts * classes + classes - 1 - pairs % classes)
    return classes - 1 - best % classes
