"""What several people said of the same samples: their vote, and how well they agree."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from cbmcore.runtime.arrays import Array

_MOST_SAMPLES = 5000
_MOST_NUMBERS = 1000  # The agreement on numbers compares every pair of them.


@dataclass(frozen=True, eq=False)
class Ratings:
    """The answers of up to R raters on each of N samples, with NaN where there is none."""

    concepts: Array
    """[N, R, K] where "probably" is a fraction between no and yes."""
    target: Array
    """[N, R]"""

    def take(self, rows: Array) -> Self:
        return type(self)(self.concepts[rows], self.target[rows])


def vote(answers: Array, is_continuous: bool) -> Array:
    """Return each sample's commonest answer [N], or for numbers the median, from answers [N, R].

    A tie goes to the earlier rater, and "probably" counts for less than a sure answer. The result is NaN where nobody
    answered.
    """
    candidates = answers if is_continuous else answers.round()
    support = np.empty(answers.shape)
    for rater, own in enumerate(candidates.T):
        if is_continuous:
            support[:, rater] = -np.nansum(np.abs(answers - own[:, None]), axis=1)
        else:
            support[:, rater] = np.nansum((1 - np.abs(answers - own[:, None])).clip(min=0), axis=1)
    support[np.isnan(answers)] = -np.inf
    return candidates[np.arange(len(answers)), support.argmax(1)]


def without_hedges(answers: Array, is_binary: Sequence[bool]) -> Array:
    """Return answers [..., K] with each "probably" taken as the yes or no that it leans to."""
    is_hedge = (answers > 0) & (answers < 1) & np.array(is_binary, bool)
    return np.where(is_hedge, answers.round(), answers) if is_hedge.any() else answers


def compared_samples(answers: Array) -> Array:
    """Return the rows of answers [N, R] that hold two answers or more."""
    return np.flatnonzero((~np.isnan(answers)).sum(1) > 1)


def krippendorff_alpha(answers: Array, is_continuous: bool) -> float:
    """Measure the agreement of answers [N, R]: 1 is perfect, and 0 is chance. It is NaN if they never vary.

    A large table is measured on a seeded sample of its rows.
    """
    from nltk.metrics import AnnotationTask, binary_distance, interval_distance

    most = _MOST_NUMBERS // answers.shape[1] if is_continuous else _MOST_SAMPLES
    answers = answers[np.random.default_rng(0).permutation(compared_samples(answers))[:most]]
    samples, raters = np.nonzero(~np.isnan(answers))
    values = answers[samples, raters] if is_continuous else answers[samples, raters].round()
    if len(np.unique(values)) < 2:
        return math.nan
    triples = zip(raters.tolist(), samples.tolist(), values.tolist(), strict=True)
    return AnnotationTask(triples, interval_distance if is_continuous else binary_distance).alpha()
