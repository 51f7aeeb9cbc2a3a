"""How far a mean over seeds and test samples may be from the mean over all seeds and all such samples.

Resampling seeds and samples together has a variance in closed form, so nothing here is drawn at random. It has two
parts: the sampling of test samples, or of their groups, which no number of seeds averages away; and the spread of the
seeds. Each part gets Student's t for its own degrees of freedom, and the two add up in squares (Cochran and Cox). A
rate near 0 or 1 has few errors to estimate a variance from, so its interval is Wilson's at the same precision.

A verdict needs more than that. After a correction for many comparisons it lies far in the tail, where seeds that agree
by chance would decide it. So a p-value is averaged over all seed variances that could have given the one seen, which
makes it a generalised p-value (Tsui and Weerahandi, 1989).
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_Z = 1.96


class SampleScores(NamedTuple):
    """One run's score on each sample. NaN marks a sample that wasn't scored."""

    scores: NDArray[Any]
    groups: NDArray[np.integer]
    """Samples of one group aren't independent. A sample without a subject is a group of its own."""

    def scored(self) -> "SampleScores":
        kept = ~np.isnan(self.scores)
        return SampleScores(self.scores[kept].astype(float), self.groups[kept])

    def shares(self, size: int) -> NDArray[np.float64]:
        """What each group adds to the mean, beyond the mean itself."""
        return np.bincount(self.groups, (self.scores - self.scores.mean()) / len(self.scores), size).astype(float)


@dataclass(frozen=True)
class Estimate:
    """A mean over seeds and test samples, with the variances that its interval needs."""

    mean: float
    seeds: int
    spread: float
    """The variance of the seeds' own means, divided by their number."""
    sample_variance: float = 0.0
    groups: int = 0
    largest_share: float = 0.0
    """The most that one group adds to the mean."""
    from_samples_alone: float = 0.0
    """The part of `spread` that seeds of equal skill would show too."""
    least_variance: float = 0.0
    """What one more error would add. Two models may agree on every test sample, and still differ."""

    @property
    def half_width(self) -> float:
        """Of the 95% interval."""
        from scipy.special import stdtrit

        shared = max(self.sample_variance - self.from_samples_alone, 0) + self.least_variance
        parts = [(self.groups - 1, shared), (self.seeds - 1, self.spread)]
        squares = [float(stdtrit(freedom, 0.975)) ** 2 * variance for freedom, variance in parts if freedom > 0]
        return math.sqrt(sum(squares)) if squares else math.nan

    def rate_interval(self, most_samples: float = math.inf) -> tuple[float, float]:
        """The 95% interval of a mean from 0 to 1: Wilson's, with a correction for continuity, for as many independent
        samples as would be this precise. `most_samples` caps those."""
        rate = min(max(self.mean, 0), 1)
        half_width = self.half_width
        has_spread = 0 < rate < 1 and half_width > 1e-9
        count = _Z**2 * rate * (1 - rate) / half_width**2 if has_spread else self.groups
        if count > self.groups > 0:  # What seeds add must hold if two more groups were wrong in all of them.
            count = max(1 / (1 / count + 2 / (self.groups**2 * rate * (1 - rate))), self.groups)
        count = min(count, most_samples)

        def end(centre: float, sign: int) -> float:
            width = _Z * math.sqrt(centre * (1 - centre) / count + (_Z / count / 2) ** 2)
            return (centre + _Z**2 / count / 2 + sign * width) / (1 + _Z**2 / count)

        step = 0.5 / max(count, self.groups)
        return end(max(rate - step, 0), -1), end(min(rate + step, 1), 1)

    @property
    def p_value(self) -> float:
        """Two-sided, of a mean of 0. It is 1 if the interval holds 0.

        Half a group is taken off, so that a lead of a few samples proves nothing.
        """
        from scipy.special import stdtr

        lead = abs(self.mean) - self.largest_share / 2
        if lead <= 1e-9 or self.seeds < 2 or not abs(self.mean) > self.half_width:
            return 1.0
        if self.groups < 2:
            return 2 * float(stdtr(self.seeds - 1, -lead / math.sqrt(self.spread))) if self.spread else 0.0
        ratios, weights = _chi_squared_ratios(self.seeds - 1)
        variances = self.sample_variance + np.maximum(self.spread / ratios - self.from_samples_alone, 0)
        return 2 * float(weights @ stdtr(self.groups - 1, -lead / np.sqrt(variances.clip(min=1e-300))))


@cache
def _chi_squared_ratios(freedom: int) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Points and weights that integrate over a sample variance's ratio to the true one, finely in both tails."""
    from scipy.special import chdtri, expit

    above = expit(np.linspace(-12, 20, 130))
    weights = above * (1 - above)
    return chdtri(freedom, above) / freedom, weights / weights.sum()


def over_seeds(values: Sequence[float]) -> Estimate:
    """For a value that involves no samples, or whose samples' scores weren't stored."""
    variance = float(np.var(values, ddof=1)) / len(values) if len(values) > 1 else 0.0
    return Estimate(float(np.mean(values)), len(values), variance)


def over_seeds_and_samples(runs: Sequence[SampleScores]) -> Estimate:
    """The runs may score the same samples, or different ones as folds do."""
    runs = [run.scored() for run in runs]
    seeds = len(runs)
    means = [run.scores.mean() for run in runs]
    size = max(run.groups.max() for run in runs) + 1
    shares = np.stack([run.shares(size) for run in runs]) / seeds  # [seeds, groups]
    groups = len(np.unique(np.concatenate([run.groups for run in runs])))
    correction = groups / max(groups - 1, 1)
    sample_variance = correction * float((shares.sum(0) ** 2).sum())
    spread = 0.0
    from_samples_alone = 0.0
    if seeds > 1:
        spread = float(np.var(means, ddof=1)) / seeds
        from_samples_alone = (correction * float((shares**2).sum()) - sample_variance / seeds) * seeds / (seeds - 1)
    largest = float(np.abs(shares.sum(0)).max())
    return Estimate(float(np.mean(means)), seeds, spread, sample_variance, groups, largest, from_samples_alone)


def holm(p_values: Sequence[float], level: float = 0.05) -> list[bool]:
    """Which of several claims stand, if the chance that any false one does is to be at most `level`."""
    stands = [False] * len(p_values)
    for rank, position in enumerate(np.argsort(p_values)):
        if p_values[position] > level / (len(p_values) - rank):
            break
        stands[position] = True
    return stands
