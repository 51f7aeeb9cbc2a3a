"""What corrections cost, and the regime of the Matryoshka paper's Theorem 1.

The theorem is about the tail of the first level that fixes an error. One geometric fit to all levels would follow the
mean level instead, and so depend on where the levels start. So the fit takes only the errors that a level after the
first fixes, and a regime is named only if that fit stands and the interval of ρ excludes 1.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from analysis.stats.uncertainty import SampleScores, over_seeds_and_samples

MIN_TAIL, MIN_LEVELS = 20, 4
_UNEVEN = 1.25  # Rounding to whole concepts leaves the ratios of geometric levels closer to their mean than this.
_LOG_RATES = np.linspace(-8, 8, 16_001)


@dataclass(frozen=True)
class Efficiency:
    expected_cost: float
    """The mean size of the first level that fixes an error; all concepts for one that is never fixed."""
    cost_interval: tuple[float, float]
    never_fixed: float
    """The share of errors that no level fixes. They count in the cost, and not in the fit."""
    regime: str
    """`efficient`, `heavy-tailed`, `not geometric` or `undecided`. No data can establish the balanced one, ρ = 1."""
    reason: str = ""
    """Why no regime is named."""
    growth: float = math.nan
    """r, the ratio of successive levels."""
    decay_rate: float = math.nan
    """γ of the tail."""
    ratio_interval: tuple[float, float] = (math.nan, math.nan)
    """The 95% likelihood interval of ρ."""
    fit_p_value: float = math.nan
    """Of Pearson's χ² test that the tail is geometric."""

    @property
    def spectral_ratio(self) -> float:
        """ρ = rγ. It means nothing if the regime is `not geometric`."""
        return self.growth * self.decay_rate

    @property
    def exponent(self) -> float | None:
        """In the heavy-tailed regime the cost grows as K^α, with α = 1 + log γ / log r. It can't grow faster than K."""
        return min(1 + math.log(self.decay_rate, self.growth), 1.0) if self.regime == "heavy-tailed" else None


def fit_efficiency(first_fix: ArrayLike, levels: Sequence[int]) -> Efficiency:
    """The expected cost of correcting errors level by level, and the regime of the Matryoshka paper's Theorem 1.

    Args:
        first_fix: For each sample that was wrong at first, the number of corrections that first makes it right, or NaN.
        levels: The ascending numbers of concepts after which an expert may stop. A regime needs four or more, of which
            those after the first grow by one ratio.

    Example:
        >>> first_fix = np.repeat([5, 12, 20, 50, 100], [300, 90, 30, 10, 3])
        >>> found = analysis.fit_efficiency(first_fix, [7, 14, 28, 56, 112])
        >>> found.regime, round(found.spectral_ratio, 2), round(found.expected_cost, 1)
        ('efficient', 0.66, 11.8)
    """
    fixes = np.asarray(first_fix, float)
    return pooled_efficiency([SampleScores(fixes, np.arange(len(fixes)))], levels)


def pooled_efficiency(runs: Sequence[SampleScores], levels: Sequence[int]) -> Efficiency:
    """Each run's scores are its errors' first fixes."""
    sizes = np.asarray(levels)
    if len(sizes) == 0 or sizes[0] < 1 or (np.diff(sizes) <= 0).any():
        raise ValueError(f"The levels {sizes.tolist()} must be ascending numbers of concepts.")
    # Each error's position among the levels. One past the last, which is also where NaN goes, means never.
    steps = [SampleScores(np.searchsorted(sizes, run.scores), run.groups) for run in runs if len(run.scores)]
    if not steps:
        return Efficiency(math.nan, (math.nan, math.nan), math.nan, "undecided", "there are no errors")
    cost_of_step = np.append(sizes, sizes[-1]).astype(float)
    cost = over_seeds_and_samples([SampleScores(cost_of_step[run.scores], run.groups) for run in steps])
    counts = np.bincount(np.concatenate([run.scores for run in steps]), minlength=len(sizes) + 1)
    found = Efficiency(
        cost.mean, (cost.mean - cost.reach, cost.mean + cost.reach), counts[-1] / counts.sum(), "undecided"
    )

    if len(sizes) < MIN_LEVELS:
        return replace(found, reason=f"under {MIN_LEVELS} levels")
    ratios = sizes[2:] / sizes[1:-1]
    growth = float(ratios.prod() ** (1 / len(ratios)))
    if np.abs(np.log(ratios / growth)).max() > math.log(_UNEVEN):
        return replace(found, regime="not geometric", reason="the levels don't grow by one ratio")
    tail = counts[1:-1]
    if tail.sum() < MIN_TAIL * len(steps):
        return replace(found, growth=growth, reason=f"under {MIN_TAIL} errors a run in the tail")
    return _with_tail_fit(replace(found, growth=growth), tail, _design_effect(steps, len(sizes)), len(steps))


def _design_effect(steps: list[SampleScores], levels: int) -> float:
    """How many of the tail's samples are worth one independent sample. Seeds mostly fail on the same ones."""
    tails = [SampleScores(np.where((s > 0) & (s < levels), s, np.nan), groups) for s, groups in steps]
    tails = [tail for tail in tails if not np.isnan(tail.scores).all()]
    pooled = np.concatenate([tail.scores[~np.isnan(tail.scores)] for tail in tails])
    is_independent = len(steps) == 1 and len(np.unique(steps[0].groups)) == len(steps[0].groups)
    if is_independent or pooled.var() == 0:
        return float(len(steps))
    return max((over_seeds_and_samples(tails).reach / 1.96) ** 2 / (pooled.var() / len(pooled)), 1.0)


def _with_tail_fit(found: Efficiency, tail: NDArray[np.int64], design_effect: float, runs: int) -> Efficiency:
    """P(level i) ∝ γ^i, by maximum likelihood on a fine grid."""
    from scipy.special import chdtrc, chdtri, log_softmax

    log_shares = log_softmax(_LOG_RATES[:, None] * np.arange(len(tail)), axis=1)
    likelihood = log_shares @ tail / design_effect
    best = likelihood.argmax()
    plausible = _LOG_RATES[2 * (likelihood[best] - likelihood) <= chdtri(1, 0.05)]
    low, high = (found.growth * math.exp(end) for end in plausible[[0, -1]])

    # Seeds that disagree widen the interval, but make a wrong shape no more acceptable.
    expected = tail.sum() * np.exp(log_shares[best])
    p_value = float(chdtrc(len(tail) - 2, ((tail - expected) ** 2 / expected).sum() / min(design_effect, runs)))
    found = replace(found, decay_rate=math.exp(_LOG_RATES[best]), ratio_interval=(low, high), fit_p_value=p_value)
    if p_value < 0.05:
        return replace(found, regime="not geometric", reason="the tail fails the χ² test")
    if low <= 1 <= high:
        return replace(found, reason="the interval holds 1")
    return replace(found, regime="efficient" if high < 1 else "heavy-tailed")
