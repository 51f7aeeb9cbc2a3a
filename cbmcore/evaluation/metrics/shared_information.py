"""Concept-task and interconcept leakage (Parisini et al., 2025): what codes say beyond their true concepts.

A concept's code z is its predicted probability, as there. On embeddings, the estimates would grow with their width.

CTLᵢ = max(0, I(zᵢ; y) − I(cᵢ; y)) / H(y), and ICLᵢⱼ = max(0, N(zᵢ, zⱼ) − N(cᵢ, cⱼ)), with N(a, b) = I(a; b) /
√(I(a; a) I(b; b)). Both are means over the discrete concepts, or over at most 100 seeded pairs of them. The estimates
depend on the number of samples, so at most 1,000 are used.

Clipping at 0 biases both upwards. A floor is the same score after shuffling each code among the samples that share
that concept's true value, which leaves nothing to leak.
"""

from collections.abc import Callable, Iterator
from itertools import combinations, pairwise
from statistics import fmean
from typing import NamedTuple

import numpy as np

from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.runtime.arrays import Array
from cbmcore.runtime.progress import PULSE
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

_NEIGHBOURS = 3
_ROWS = 1000
_PAIRS = 100


def counted(a: Array, b: Array) -> float:
    """The mutual information of two discrete variables [N], in nats."""

    def entropy(*columns: Array) -> float:
        shares = np.unique(np.stack(columns, 1), axis=0, return_counts=True)[1] / len(a)
        return float(-(shares * np.log(shares)).sum())

    return entropy(a) + entropy(b) - entropy(a, b)


def _radius(points: Array, neighbours: Array | int) -> Array:
    """[N] just under the distance to that neighbour, in the maximum norm."""
    from scipy.spatial import KDTree

    distances = KDTree(points).query(points, _NEIGHBOURS + 1, p=np.inf)[0]
    return np.nextafter(distances[np.arange(len(points)), neighbours], 0)


def _within(points: Array, radius: Array) -> Array:
    """[N] how many points are that near to each, itself included."""
    from scipy.spatial import KDTree

    return KDTree(points).query_ball_point(points, radius, p=np.inf, return_length=True)


def ross(z: Array, labels: Array) -> float:
    """Ross's (2014) estimate for z [N, E] and discrete labels [N]. A label that occurs once is left out."""
    from scipy.special import digamma

    _, inverse, counts = np.unique(labels, return_inverse=True, return_counts=True)
    is_kept = counts[inverse] > 1
    if not is_kept.any():
        return 0.0
    z = z[is_kept]
    sizes = counts[inverse][is_kept]
    neighbours = np.minimum(counts[inverse][is_kept] - 1, _NEIGHBOURS)
    apart = np.column_stack([z, inverse[is_kept] * (2 * np.ptp(z) + 1)])  # No other label's point is near.
    terms = digamma(neighbours) - digamma(sizes) - digamma(_within(z, _radius(apart, neighbours)))
    return max(float(digamma(len(z)) + terms.mean()), 0.0)


def kraskov(a: Array, b: Array) -> float:
    """The first estimate of Kraskov et al. (2004), for [N, E] and [N, E']."""
    from scipy.special import digamma

    radius = _radius(np.hstack([a, b]), _NEIGHBOURS)
    terms = digamma(_within(a, radius)) + digamma(_within(b, radius))
    return max(float(digamma(len(a)) + digamma(_NEIGHBOURS) - terms.mean()), 0.0)


class _Concept(NamedTuple):
    """One concept's code and true value on each sample."""

    code: Array
    """[N, E]"""
    truth: Array
    """[N] NaN where it is unknown."""

    def shuffled(self, rng: np.random.Generator) -> "_Concept":
        code = self.code.copy()
        for value in np.unique(self.truth):
            code[self.truth == value] = rng.permutation(code[self.truth == value])
        return _Concept(code, self.truth)


def _concepts(seen: Observed, rng: np.random.Generator) -> tuple[list[_Concept], Array]:
    """Return the discrete concepts and the labels, on a sample of rows. A jitter breaks ties between codes."""
    rows = np.random.default_rng(0).permutation(len(seen))[:_ROWS]
    z = seen.probabilities.cpu().numpy()[rows].astype(float)
    columns = seen.model.columns
    truth = seen.dataset.concept_values[seen.rows[rows]][:, seen.order]
    concepts = []
    for j, (start, stop) in enumerate(pairwise(columns.offsets)):
        if columns.concepts[j].kind != "continuous":
            code = z[:, start:stop]
            concepts.append(_Concept(code / (code.std(0).max() or 1) + rng.normal(0, 1e-10, code.shape), truth[:, j]))
    return concepts, seen.dataset.labels[seen.rows[rows]]


def _task_leakage(concepts: list[_Concept], labels: Array) -> Iterator[float]:
    for code, truth in concepts:
        PULSE.beat()
        known = ~np.isnan(truth)
        entropy = counted(labels[known], labels[known]) if known.sum() > _NEIGHBOURS else 0
        if entropy > 0:
            yield max(ross(code[known], labels[known]) - counted(truth[known], labels[known]), 0) / entropy


def _mutual_leakage(concepts: list[_Concept], labels: Array) -> Iterator[float]:
    pairs = list(combinations(concepts, 2))
    for position in np.random.default_rng(0).permutation(len(pairs))[:_PAIRS]:
        PULSE.beat()
        first, second = pairs[position]
        known = ~np.isnan(first.truth) & ~np.isnan(second.truth)
        a = first.truth[known]
        b = second.truth[known]
        entropies = counted(a, a) * counted(b, b) if known.sum() > _NEIGHBOURS else 0
        if entropies > 0:
            own_information = (1 / np.arange(_NEIGHBOURS, len(a))).sum()  # Kraskov's I(z; z) = ψ(N) − ψ(k).
            learnt = kraskov(first.code[known], second.code[known]) / own_information
            yield max(learnt - counted(a, b) / entropies**0.5, 0)


def _part(name: str, leakage: Callable[[list[_Concept], Array], Iterator[float]], *more_needs: Need) -> Part:
    def compute(seen: Observed, _: Context) -> Iterator[Measurement]:
        rng = np.random.default_rng(seen.seed)
        concepts, labels = _concepts(seen, rng)
        for metric, measured in ((name, concepts), (f"{name}_floor", [concept.shuffled(rng) for concept in concepts])):
            values = list(leakage(measured, labels))
            if values:
                yield Measurement(metric, len(seen.order), fmean(values))

    needs = (Need.CONCEPTS, Need.DISCRETE_CONCEPTS, *more_needs)
    specs = (
        MetricSpec(name, name, "fraction", higher_is_better=False, needs=needs),
        MetricSpec(f"{name}_floor", name, "fraction", higher_is_better=False, needs=needs, is_objective=False),
    )
    return Part(name, compute, specs, needs, version=3)


CTL = _part("ctl", _task_leakage, Need.CLASSES)
ICL = _part("icl", _mutual_leakage)
