"""The order Π in which concepts enter the nested prefixes."""

from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from cbmcore.config.errors import UserError, some, unknown
from cbmcore.data.dataset import ENOUGH_KNOWN, Dataset, numeric_concepts
from cbmcore.data.files import read_lines
from cbmcore.data.statistics.information import mutual_information
from cbmcore.data.words import fold
from cbmcore.runtime.arrays import Array

METHODS = ("mrmr", "relevance", "random", "weight")
_TIE = 1e-12


@dataclass(frozen=True)
class Ranking:
    """An order of the concepts, with the scores behind it.

    All arrays are [K], by rank, in nats. Redundancy is the mean I(c; c') over the concepts ranked earlier.
    """

    order: Array
    relevance: Array
    redundancy: Array

    def table(self, dataset: Dataset) -> dict[str, Array]:
        return {
            "rank": np.arange(1, len(self.order) + 1),
            "concept": np.array([dataset.concepts[j].name for j in self.order]),
            "score": self.relevance - self.redundancy,
            "relevance": self.relevance,
            "redundancy": self.redundancy,
        }


@dataclass(frozen=True)
class _Information:
    """The mutual information of each concept with the target, and with each other concept."""

    relevance: Array
    """[K]"""
    shared: Array
    """[K, K]"""
    known: Array
    """[K] the share of rows."""
    is_constant: Array

    @classmethod
    def of(cls, dataset: Dataset, rows: Array) -> Self:
        relevance, shared = mutual_information(dataset, rows)
        known = (~np.isnan(dataset.concept_values))[rows].mean(0)
        return cls(relevance, shared, known, is_constant=shared.diagonal() < _TIE)

    def discounted(self) -> Self:
        """Discount the concepts that are known in few rows, whose estimates are noisy and help only those rows."""
        trust = np.minimum(self.known / ENOUGH_KNOWN, 1)
        trust = trust / (trust.max() or 1)
        return replace(self, relevance=self.relevance * trust, shared=self.shared * np.minimum.outer(trust, trust))

    def order(self, method: str) -> Array:
        """Order the concepts greedily. Constant concepts come last, and in a tie the lower index wins."""
        order: list[int] = []
        total = np.zeros(len(self.known))
        is_unranked = np.ones(len(self.known), bool)
        for taken in range(len(self.known)):
            varying = is_unranked & ~self.is_constant
            score = np.where(varying if varying.any() else is_unranked, self.relevance - total / max(taken, 1), -np.inf)
            best = int(np.argmax(score >= score.max() - _TIE))
            order.append(best)
            is_unranked[best] = False
            total += self.shared[best] if method == "mrmr" else 0
        return np.array(order)


def mrmr(dataset: Dataset, rows: Array) -> Ranking:
    """Rank the concepts by minimum redundancy and maximum relevance (Matryoshka eq. 1)."""
    return rank_concepts(dataset, "mrmr", 0, rows)


def rank_concepts(dataset: Dataset, method: str, seed: int, rows: Array | None = None) -> Ranking:
    """Order by one of `METHODS` or by a file, from the given rows (default: train)."""
    information = (_train_information(dataset) if rows is None else _Information.of(dataset, rows)).discounted()
    if method in ("mrmr", "relevance"):
        order = information.order(method)
    elif method == "random":
        order = np.random.default_rng(seed).permutation(len(dataset.concepts))
    elif method == "weight":
        order = np.argsort(-head_weights(dataset, rows).round(9), kind="stable")
    else:
        order = read_order(dataset, method)
    return _scored(order, information.relevance, information.shared)


@lru_cache(maxsize=2)
def _train_information(dataset: Dataset) -> _Information:
    return _Information.of(dataset, dataset.rows("train"))


def _scored(order: Array, relevance: Array, shared: Array) -> Ranking:
    earlier = np.tril(shared[np.ix_(order, order)], -1).sum(1)
    return Ranking(order, relevance[order], earlier / np.maximum(np.arange(len(order)), 1))


def head_weights(dataset: Dataset, rows: Array | None = None) -> Array:
    """Return Σ_class |W| [K] of a linear head fitted to the true concepts (Matryoshka D.4)."""
    from sklearn.linear_model import LogisticRegression, Ridge

    rows = dataset.labelled(dataset.rows("train") if rows is None else rows)
    inputs = numeric_concepts(dataset, rows, range(len(dataset.concepts)), like=rows)
    head = LogisticRegression(max_iter=500) if dataset.is_classification else Ridge()
    weights = np.abs(np.atleast_2d(head.fit(inputs, dataset.labels[rows]).coef_)).sum(0)
    widths = np.array([concept.width for concept in dataset.concepts])
    return np.add.reduceat(weights, widths.cumsum() - widths)


def read_order(dataset: Dataset, file: str) -> Array:
    """Read an order from a `.txt` file with one name a line, or from a table with the columns `rank` and `concept`."""
    path = Path(file)
    if not path.is_file():
        raise UserError(f"model.order={file} is neither a file nor one of {', '.join(METHODS)}.")
    if path.suffix.lower() == ".txt":
        names = read_lines(path, str)
    else:
        from cbmcore.data.tables.formats.parsers import read_table
        from cbmcore.data.tables.formats.text_table import Layout

        columns = {
            fold(name): cells.to_pylist() for name, cells in read_table(path, Layout(["concept"])).columns.items()
        }
        try:
            ranks = [float(rank.replace(",", ".")) for rank in columns["rank"]]
        except (KeyError, ValueError):
            raise UserError(f"{path} needs a column 'rank' with a number in each row.") from None
        names = [columns["concept"][row] for row in np.argsort(ranks, kind="stable")]
    position = {fold(concept.name): j for j, concept in enumerate(dataset.concepts)}
    order = []
    for name in names:
        key = fold(name) if fold(name) in position else fold(name).removeprefix("'")
        if key not in position:
            raise unknown(f"concept in {path}:", name, [concept.name for concept in dataset.concepts])
        order.append(position[key])
    counts = np.bincount(order, minlength=len(dataset.concepts))
    if (counts != 1).any():
        wrong = some(f"{dataset.concepts[j].name} ({counts[j]} times)" for j in np.flatnonzero(counts != 1))
        raise UserError(f"{path} must list each concept once. It has {wrong}.")
    return np.array(order)
