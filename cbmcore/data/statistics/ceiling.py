"""What a predictor that reads only the true concepts scores.

It is fitted on train like any model, so it is a reference and no bound: another model may beat it honestly.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np

from cbmcore.data.dataset import Dataset, numeric_concepts
from cbmcore.data.statistics.information import discretise
from cbmcore.runtime.arrays import Array

_MOST_FITTED_ROWS = 20_000
_NEARLY_ALL = 0.99


@dataclass(frozen=True)
class ConceptPredictor:
    """A classifier or regressor that reads the true concepts."""

    name: str
    dataset: Dataset
    answer: Callable[[Array], Array]
    """From rows of the dataset to their predicted targets."""

    def scores(self, rows: Array) -> Array:
        """Return each row's score, whose mean is the accuracy or R²."""
        answers = self.answer(rows)
        truth = self.dataset.labels[rows]
        if self.dataset.is_classification:
            return (answers == truth).astype(float)
        return 1 - (answers - truth).astype(float) ** 2 / truth.var()


@lru_cache(maxsize=4)
def true_concept_predictor(dataset: Dataset, order: tuple[int, ...]) -> ConceptPredictor:
    """Fit the best predictor of the target from the true concepts.

    That is a lookup table where patterns of concepts repeat. Elsewhere a linear model or a forest may win on
    validation.
    """
    lookup = ConceptPredictor(
        "a lookup table", dataset, lambda rows: lookup_answers(dataset, np.array(order), rows)[-1]
    )
    train = dataset.labelled(dataset.rows("train"))
    validation = _subsample(dataset.rows("val"))
    varying = [j for j in order if not dataset.is_constant[j]]
    if (
        len(validation) == 0
        or not varying
        or len(np.unique(dataset.labels[train])) < 2
        or _share_seen(dataset, list(order), _subsample(train), validation) >= _NEARLY_ALL
    ):
        return lookup
    candidates = [lookup, *_fitted_predictors(dataset, varying, _subsample(train))]
    return max(candidates, key=lambda predictor: predictor.scores(validation).mean())


def _subsample(rows: Array) -> Array:
    if len(rows) <= _MOST_FITTED_ROWS:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, _MOST_FITTED_ROWS, replace=False))


def _share_seen(dataset: Dataset, concepts: list[int], train: Array, rows: Array) -> float:
    """Return the share of the rows whose pattern of concepts also occurs in `train`."""
    seen = {pattern.tobytes() for pattern in dataset.concept_values[train][:, concepts]}
    return float(np.mean([pattern.tobytes() in seen for pattern in dataset.concept_values[rows][:, concepts]]))


def _fitted_predictors(dataset: Dataset, concepts: list[int], train: Array) -> list[ConceptPredictor]:
    from sklearn import ensemble, linear_model

    encode = partial(numeric_concepts, dataset, concepts=concepts, like=train)
    forest = {"n_estimators": 50, "min_samples_leaf": 3, "max_leaf_nodes": 1000, "random_state": 0}
    if dataset.is_classification:
        models = linear_model.LogisticRegression(max_iter=200), ensemble.RandomForestClassifier(**forest)
    else:
        models = linear_model.Ridge(), ensemble.RandomForestRegressor(**forest)
    predictors = []
    for name, model in zip(("a linear model", "a random forest"), models, strict=True):
        with warnings.catch_warnings(action="ignore"):  # Of a fit that is still improving.
            model.fit(encode(train), dataset.labels[train])
        predictors.append(ConceptPredictor(name, dataset, partial(_predicted, model, encode)))
    return predictors


def _predicted(model: Any, encode: Callable[[Array], Array], rows: Array) -> Array:
    return model.predict(encode(rows))


def concept_ceiling(dataset: Dataset, order: Array, rows: Array) -> Array:
    """Return the accuracy, or R², of a lookup table on the first k true concepts, for k = 0 to len(order)."""
    return _ceiling(dataset, tuple(order.tolist()), tuple(rows.tolist()))


@lru_cache(maxsize=4)  # Most runs of a study ask for the same.
def _ceiling(dataset: Dataset, order: tuple[int, ...], rows: tuple[int, ...]) -> Array:
    truth = dataset.labels[list(rows)]
    answers = lookup_answers(dataset, np.array(order), np.array(rows))
    if dataset.is_classification:
        return (answers == truth).mean(1)
    return 1 - ((answers - truth) ** 2).mean(1) / truth.var()


def lookup_answers(dataset: Dataset, order: Array, rows: Array) -> Array:
    """Return what a lookup table on the first k true concepts predicts, as [len(order) + 1, len(rows)].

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
            # Where a concept has one value, only whether it is known could tell anything, and no model is told that.
            if len(active) == 0 or dataset.is_constant[order[k - 1]]:
                continue
            pattern = _refined(pattern, dataset, samples[active], order[k - 1])
        in_train = active < len(train)
        shared = _is_in_train_and_rows(pattern, in_train)
        active = active[shared]
        pattern = pattern[shared]
        in_train = in_train[shared]
        if len(active):
            summarise = _most_common if dataset.is_classification else _mean
            table = summarise(pattern[in_train], dataset.labels[samples[active[in_train]]])
            answers[k, active[~in_train] - len(train)] = table[pattern[~in_train]]
    return answers


def _refined(pattern: Array, dataset: Dataset, rows: Array, concept: int) -> Array:
    """Split the patterns by one more concept, and number them from 0. Unknown counts as a value of its own."""
    codes, size = discretise(dataset.concept_values[rows, concept], dataset.concepts[concept])
    return np.unique(pattern * (size + 1) + codes + 1, return_inverse=True)[1]


def _is_in_train_and_rows(pattern: Array, in_train: Array) -> Array:
    learnt = np.bincount(pattern[in_train], minlength=len(pattern))
    asked = np.bincount(pattern[~in_train], minlength=len(pattern))
    return (learnt[pattern] > 0) & (asked[pattern] > 0)


def _mean(pattern: Array, labels: Array) -> Array:
    return np.bincount(pattern, labels) / np.maximum(np.bincount(pattern), 1)


def _most_common(pattern: Array, labels: Array) -> Array:
    """Return each pattern's most common class. In a tie the lowest class wins."""
    classes = labels.max() + 1
    pairs, counts = np.unique(pattern * classes + labels, return_counts=True)
    patterns, pair_labels = np.divmod(pairs, classes)
    best_first = np.lexsort((pair_labels, -counts, patterns))
    present, first = np.unique(patterns[best_first], return_index=True)
    table = np.zeros(pattern.max() + 1, np.int64)
    table[present] = pair_labels[best_first[first]]
    return table
