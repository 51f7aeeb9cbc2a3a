"""Agreement between rankings."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike

_RESAMPLES = 2000


def prefix_iou(orders: Sequence[Sequence[str]], size: int) -> float:
    """The mean, over pairs of orders, of the intersection over union of their first `size` entries."""
    return fmean(len(a & b) / len(a | b) for a, b in combinations([set(order[:size]) for order in orders], 2))


def rank_correlation(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Return Spearman's ρ and its two-sided p-value.

    Below 12 points the p-value is by permutation, since the t approximation is poor there.
    """
    from scipy import stats

    x = stats.rankdata(first)
    y = stats.rankdata(second)
    if len(x) < 3 or not x.std() or not y.std():
        return math.nan, math.nan
    method = stats.PermutationMethod(50_000, rng=np.random.default_rng(0)) if len(x) < 12 else None
    result = stats.pearsonr(x, y, method=method)
    return float(result.statistic), float(result.pvalue)


def rank_correlation_interval(correlation: float, points: int) -> tuple[float, float]:
    """The 95% interval of Spearman's ρ over so many independent points, by Bonett and Wright (2000). NaN under 4."""
    if points < 4 or math.isnan(correlation):
        return math.nan, math.nan
    highest = 1 - 6 / (points**3 - points)  # Halfway from a perfect order to one with two neighbours swapped.
    centre = math.atanh(min(max(correlation, -highest), highest))
    half_width = 1.96 * math.sqrt((1 + correlation**2 / 2) / (points - 3))
    return min(math.tanh(centre - half_width), correlation), max(math.tanh(centre + half_width), correlation)


def correlation_over_seeds(first: ArrayLike, second: ArrayLike) -> tuple[float, float, float]:
    """Return Spearman's ρ between the means of two [configs, seeds] tables, and its 95% interval by resampling seeds.

    The quantiles are widened by Student's t (Hesterberg, 2015), since few seeds understate their own spread. The
    interval is NaN for one seed.
    """
    from scipy import stats

    tables = [np.asarray(table, float) for table in (first, second)]
    seeds = tables[0].shape[1]
    counts = np.random.default_rng(0).multinomial(seeds, np.full(seeds, 1 / seeds), _RESAMPLES)
    weights = np.vstack([np.ones(seeds), counts])
    x, y = (stats.rankdata((weights @ table.T).round(10), axis=1) for table in tables)
    x -= x.mean(1, keepdims=True)
    y -= y.mean(1, keepdims=True)
    with np.errstate(invalid="ignore"):
        estimate, *resampled = (x * y).sum(1) / np.sqrt((x**2).sum(1) * (y**2).sum(1))
    if seeds < 2 or math.isnan(estimate):
        return float(estimate), math.nan, math.nan
    tail = stats.norm.cdf(stats.t.ppf(0.025, seeds - 1) * math.sqrt(seeds / (seeds - 1)))
    low, high = np.nanquantile(resampled, [tail, 1 - tail])
    return float(estimate), float(min(low, estimate)), float(max(high, estimate))
