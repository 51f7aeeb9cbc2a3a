"""What a lookup table on the true concepts scores."""

import numpy as np

from cbmcore.base.arrays import Array
from cbmcore.data.dataset import Dataset
from cbmcore.data.information import discretise


def concept_ceiling(dataset: Dataset, order: Array, rows: Array) -> Array:
    """[len(order) + 1] the accuracy on `rows` of a lookup table on the first k true concepts; R² if continuous."""
    truth = dataset.labels[rows]
    answers = lookup_answers(dataset, order, rows)
    if dataset.is_classification:
        return (answers == truth).mean(1)
    return 1 - ((answers - truth) ** 2).mean(1) / truth.var()


def lookup_answers(dataset: Dataset, order: Array, rows: Array) -> Array:
    """[len(order) + 1, len(rows)] what a lookup table on the first k true concepts answers.

    A sample's pattern is its values of those k concepts. The table holds each pattern's most common class (or mean)
    on train. A pattern unseen on train falls back to its longest seen prefix. That is exact where patterns repeat,
    as with class-level concepts, and poor where nearly every sample has its own.
    """
    train = dataset.rows("train")
    samples = np.concatenate([train, rows])
    answers = np.zeros((len(order) + 1, len(rows)), dataset.labels.dtype)

    # Positions in `samples` whose pattern still occurs both in train and in `rows`. The others are settled.
    active = np.arange(len(samples))
    pattern = np.zeros(len(samples), np.int64)
    for k in range(len(order) + 1):
        if k > 0:
            answers[k] = answers[k - 1]
            if len(active) == 0:
                continue
            pattern = _refined(pattern, dataset, samples[active], order[k - 1])
        in_train = active < len(train)
        shared = _on_both_sides(pattern, in_train)
        active, pattern, in_train = active[shared], pattern[shared], in_train[shared]
        if len(active):
            summarise = _most_common if dataset.is_classification else _mean
            table = summarise(pattern[in_train], dataset.labels[samples[active[in_train]]])
            answers[k, active[~in_train] - len(train)] = table[pattern[~in_train]]
    return answers


def _refined(pattern: Array, dataset: Dataset, rows: Array, concept: int) -> Array:
    """The patterns after one more concept, numbered from 0. Unknown counts as a value of its own."""
    codes, size = discretise(dataset.concept_values[rows, concept], dataset.concepts[concept])
    return np.unique(pattern * (size + 1) + codes + 1, return_inverse=True)[1]


def _on_both_sides(pattern: Array, in_train: Array) -> Array:
    learnt = np.bincount(pattern[in_train], minlength=len(pattern))
    asked = np.bincount(pattern[~in_train], minlength=len(pattern))
    return (learnt[pattern] > 0) & (asked[pattern] > 0)


def _mean(pattern: Array, labels: Array) -> Array:
    return np.bincount(pattern, labels) / np.maximum(np.bincount(pattern), 1)


def _most_common(pattern: Array, labels: Array) -> Array:
    """Each pattern's most common class. In a tie the lowest class wins."""
    classes = labels.max() + 1
    pairs, counts = np.unique(pattern * classes + labels, return_counts=True)
    patterns, pair_labels = np.divmod(pairs, classes)
    best_first = np.lexsort((pair_labels, -counts, patterns))
    present, first = np.unique(patterns[best_first], return_index=True)
    table = np.zeros(pattern.max() + 1, np.int64)
    table[present] = pair_labels[best_first[first]]
    return table
