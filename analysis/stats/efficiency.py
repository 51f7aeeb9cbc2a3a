"""What corrections cost, and the regime of the Matryoshka paper's Theorem 1.

The theorem is about the tail of the first level that fixes an error, so γ is fitted to the errors that the first level
doesn't fix. An error that no level fixes costs all K concepts, and counts at the last level. The theorem assumes only
that the tail falls at least geometrically, so a poor geometric fit withholds neither γ nor ρ.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from cbmcore.store.uncertainty import SampleScores, over_seeds_and_samples

MIN_TAIL = 20
MIN_LEVELS = 4
_UNEVEN = 1.25  # Rounding to whole concepts leaves the ratios of geometric levels closer to their mean than this.
_LOG_RATES = np.linspace(-8, 8, 16_001)


@dataclass(frozen=True)
class Efficiency:
    """The cost of fixing a model's errors level by level, and the geometric fit to their tail."""

    expected_cost: float
    """The mean size of the first level that fixes an error; all concepts for one that is never fixed."""
    cost_interval: tuple[float, float]
    never_fixed: float
    """The share of errors that no level fixes."""
    regime: str
    """`efficient`, `heavy-tailed` or `undecided`, or `not geometric` for levels that don't grow by one ratio. No data
    can establish the balanced regime, ρ = 1."""
    reason: str = ""
    """Why no regime is named."""
    growth: float = math.nan
    """r, the ratio of successive levels."""
    decay_rate: float = math.nan
    """γ of the tail. It is above 1 if later levels hold more errors than earlier ones."""
    decay_interval: tuple[float, float] = (math.nan, math.nan)
    """The 95% likelihood interval of γ."""
    fit_p_value: float = math.nan
    """Of Pearson's χ² test that the tail is exactly geometric. It is a diagnostic, and decides nothing."""

    @property
    def spectral_ratio(self) -> float:
        """ρ = rγ."""
        return self.growth * self.decay_rate

    @property
    def ratio_interval(self) -> tuple[float, float]:
        """The 95% likelihood interval of ρ."""
        low, high = self.decay_interval
        return self.growth * low, self.growth * high

    @property
    def exponent(self) -> float | None:
        """In the heavy-tailed regime the cost grows as K^α, with α = 1 + log γ / log r. It can't grow faster than K."""
        return min(1 + math.log(self.decay_rate, self.growth), 1.0) if self.regime == "heavy-tailed" else None


def fit_efficiency(first_fix: ArrayLike, levels: Sequence[int]) -> Efficiency:
    """The expected cost of correcting errors level by level, and the regime of the Matryoshka paper's Theorem 1.

    Args:
        first_fix: For each sample that was wrong at first, the number of corrections that first makes it right, or NaN.
        levels: The ascending numbers of concepts after which an expert may stop. γ and ρ need three or more, of which
            those after the first grow by one ratio. A regime needs four.

    Examples:
        >>> first_fix = np.repeat([5, 12, 20, 50, 100], [300, 90, 30, 10, 3])
        >>> found = analysis.fit_efficiency(first_fix, [7, 14, 28, 56, 112])
        >>> found.regime, round(found.spectral_ratio, 2), round(found.expected_cost, 1)
        ('efficient', 0.66, 11.8)
    """
    fixes = np.asarray(first_fix, float)
    return pooled_efficiency([SampleScores(fixes, np.arange(len(fixes)))], levels)


def pooled_efficiency(runs: Sequence[SampleScores], levels: Sequence[int]) -> Efficiency:
    """Fit as `fit_efficiency` does, over several runs. Each run's scores are its errors' first fixes."""
    sizes = np.asarray(levels)
    if len(sizes) == 0 or sizes[0] < 1 or (np.diff(sizes) <= 0).any():
        raise ValueError(f"The levels {sizes.tolist()} must be ascending numbers of concepts.")
    # Each error's position among the levels. One past the last, which is also where NaN goes, means never.
    steps = [SampleScores(np.searchsorted(sizes, run.scores), run.groups) for run in runs if len(run.scores)]
    if not steps:
        return Efficiency(math.nan, (math.nan, math.nan), math.nan, "undecided", "there are no errors")
    cost_of_step = np.append(sizes, sizes[-1]).astype(float)
    least = float(sizes[0])
    span = max(float(sizes[-1] - sizes[0]), 1e-9)
    # A cost is skewed and bounded as a rate is, so it gets a rate's interval.
    cost = over_seeds_and_samples(
        [SampleScores((cost_of_step[run.scores] - least) / span, run.groups) for run in steps]
    )
    low, high = (least + span * end for end in cost.rate_interval())
    counts = np.bincount(np.concatenate([run.scores for run in steps]), minlength=len(sizes) + 1)
    found = Efficiency(least + span * cost.mean, (low, high), counts[-1] / counts.sum(), "undecided")

    if len(sizes) < 3:
        return replace(found, reason="under 3 levels")
    ratios = sizes[2:] / sizes[1:-1]
    growth = float(ratios.prod() ** (1 / len(ratios)))
    if np.abs(np.log(ratios / growth)).max() > math.log(_UNEVEN):
        return replace(found, regime="not geometric", reason="the levels don't grow by one ratio")
    tail = np.append(counts[1:-2], counts[-2] + counts[-1])
    if not tail.any():
        return replace(found, growth=growth, reason="the first level fixes every error")

    design_effect = _design_effect(steps, len(sizes))
    # Seeds that disagree widen the interval, but make a wrong shape no more acceptable.
    distinct_errors = tail / min(design_effect, len(steps))
    decay_rate, interval = _fit_decay_rate(tail / design_effect)
    p_value = _fit_p_value(distinct_errors, decay_rate)
    found = replace(found, growth=growth, decay_rate=decay_rate, decay_interval=interval, fit_p_value=p_value)
    if len(sizes) < MIN_LEVELS:
        return replace(found, reason=f"under {MIN_LEVELS} levels")
    if tail.sum() < MIN_TAIL * len(steps):
        return replace(found, reason=f"under {MIN_TAIL} errors a run in the tail")
    return _with_regime(found, distinct_errors)


def _design_effect(steps: list[SampleScores], levels: int) -> float:
    """Return how many of the tail's samples are worth one independent sample. Seeds mostly fail on the same ones."""
    tails = [SampleScores(np.where(step > 0, step.clip(max=levels - 1), np.nan), groups) for step, groups in steps]
    tails = [tail for tail in tails if not np.isnan(tail.scores).all()]
    pooled = np.concatenate([tail.scores[~np.isnan(tail.scores)] for tail in tails])
    is_independent = len(steps) == 1 and len(np.unique(steps[0].groups)) == len(steps[0].groups)
    if is_independent or pooled.var() == 0:
        return float(len(steps))
    return max((over_seeds_and_samples(tails).half_width / 1.96) ** 2 / (pooled.var() / len(pooled)), 1.0)


def _geometric_shares(decay_rate: float, levels: int) -> NDArray[np.float64]:
    weights = decay_rate ** np.arange(levels)
    return weights / weights.sum()


def _fit_decay_rate(tail: NDArray[np.float64]) -> tuple[float, tuple[float, float]]:
    """Fit P(level i) ∝ γ^i by maximum likelihood on a fine grid. Returns γ and its 95% likelihood interval."""
    from scipy.special import chdtri, log_softmax

    likelihood = log_softmax(_LOG_RATES[:, None] * np.arange(len(tail)), axis=1) @ tail
    is_plausible = 2 * (likelihood.max() - likelihood) <= chdtri(1, 0.05)
    low, high = np.exp(_LOG_RATES[is_plausible][[0, -1]]).tolist()
    interval = (0.0 if is_plausible[0] else low, math.inf if is_plausible[-1] else high)
    return math.exp(_LOG_RATES[likelihood.argmax()]), interval


def _fit_p_value(tail: NDArray[np.float64], decay_rate: float) -> float:
    from scipy.special import chdtrc

    expected = tail.sum() * _geometric_shares(decay_rate, len(tail))
    return float(chdtrc(len(tail) - 2, ((tail - expected) ** 2 / expected).sum())) if len(tail) > 2 else math.nan


def _with_regime(found: Efficiency, tail: NDArray[np.float64]) -> Efficiency:
    """Name the regime that the interval of ρ gives, if the last level agrees: the cost at large K is decided there."""
    from scipy.stats import binom

    low, high = found.ratio_interval
    if low <= 1 <= high:
        return replace(found, reason="the interval holds 1")
    if high < 1:
        balanced_share = _geometric_shares(1 / found.growth, len(tail))[-1]
        if tail[-1] / tail.sum() > balanced_share:
            return replace(found, reason="more errors reach the last level than ρ = 1 allows")
        return replace(found, regime="efficient")
    fitted_share = _geometric_shares(min(found.decay_rate, 1), len(tail))[-1]
    if binom.cdf(round(tail[-1]), round(tail.sum()), fitted_share) < 0.05:
        return replace(found, reason="the tail falls faster than the fit, so ρ overstates the cost")
    return replace(found, regime="heavy-tailed")
