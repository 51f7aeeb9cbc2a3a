"""Agreement between rankings."""

import math
from collections.abc import Sequence
from itertools import combinations
from statistics import fmean

import numpy as np
from numpy.typing import ArrayLike


def prefix_iou(orders: Sequence[Sequence[str]], size: int) -> float:
    """The mean, over pairs of orders, of the intersection over union of their first `size` entries."""
    return fmean(len(a & b) / len(a | b) for a, b in combinations([set(order[:size]) for order in orders], 2))


def rank_correlation(first: ArrayLike, second: ArrayLike) -> tuple[float, float]:
    """Spearman's ρ and its two-sided p-value. Below 12 points that is by permutation, where the t approximation is
    poor."""
    from scipy import stats

    x, y = stats.rankdata(first), stats.rankdata(second)
    if len(x) < 3 or not x.std() or not y.std():
        return math.nan, math.nan
    method = stats.PermutationMethod(50_000, rng=np.random.default_rng(0)) if len(x) < 12 else None
    result = stats.pearsonr(x, y, method=method)
    return float(result.statistic), float(result.pvalue)
