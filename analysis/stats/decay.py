"""How fast the need for further corrections decays (Matryoshka Theorems 1 and 3, and D.6)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_FIXED = 10
_RESAMPLES = 1000


@dataclass(frozen=True)
class DecayFit:
    """P(first fixed at step i) = (1 − γ) γ^(i−1)."""

    decay_rate: float
    """γ by maximum likelihood. A sample that is never fixed counts as needing more than the last step."""
    low: float
    high: float
    """The 95% bootstrap interval over samples."""
    r_squared: float
    """Of the fitted counts per step against the observed ones."""
    log_count_rate: float
    log_count_r_squared: float
    """From a straight line through the logarithms of the non-zero counts, as we read D.6. It ignores unfixed
    samples."""
    wrong: int
    censored: int


def _counts(first_fix: ArrayLike, steps: int) -> NDArray[np.int64]:
    """[steps + 1], the never fixed last."""
    return np.bincount(np.nan_to_num(np.asarray(first_fix, float), nan=steps + 1).astype(int) - 1, minlength=steps + 1)


def fit_decay(first_fix: ArrayLike, steps: int, runs: int = 1) -> DecayFit | None:
    """Fit a geometric distribution to the step at which errors are first fixed. None if too few ever are.

    Args:
        first_fix: Each initially wrong sample's step from 1 to `steps`, or NaN if it is never fixed.
        steps: The last step.
        runs: How many runs on one test set were pooled. Those are no independent samples, so the bootstrap draws as
            many as one run has.

    Example:
        >>> first_fix = [1] * 80 + [2] * 40 + [3] * 20 + [np.nan] * 20
        >>> analysis.fit_decay(first_fix, steps=3).decay_rate
        0.5
    """
    counts = _counts(first_fix, steps)
    if counts[:-1].sum() < MIN_FIXED * runs or steps < 2:
        return None
    step, total = np.arange(1, steps + 1), counts.sum()

    def rate(drawn: NDArray[np.int64]) -> NDArray[np.float64]:
        return 1 - drawn[..., :-1].sum(-1) / (drawn @ np.append(step, steps))

    def explained(observed: NDArray[np.generic], fitted: NDArray[np.generic]) -> float:
        seen = observed.astype(float)
        return float(1 - ((seen - fitted) ** 2).sum() / (seen.var() * len(seen))) if seen.var() else math.nan

    gamma = float(rate(counts))
    low, high = np.quantile(
        rate(np.random.default_rng(0).multinomial(total // runs, counts / total, _RESAMPLES)), [0.025, 0.975]
    )
    seen, log_rate, log_fit = counts[:-1] > 0, math.nan, math.nan
    if seen.sum() > 1:
        line = np.polyfit(step[seen], logs := np.log(counts[:-1][seen]), 1)
        log_rate, log_fit = math.exp(line[0]), explained(logs, np.polyval(line, step[seen]))
    fit = explained(counts[:-1], total * (1 - gamma) * gamma ** (step - 1))
    return DecayFit(gamma, float(low), float(high), fit, log_rate, log_fit, int(total), int(counts[-1]))


@dataclass(frozen=True)
class Efficiency:
    fit: DecayFit
    growth: float
    """r, the ratio of successive levels."""
    expected_cost: float
    """The mean size of the first level that fixes a sample; K for one that is never fixed."""
    cost_bound: float
    """Theorem 3's C k₁ Σ ρ^(i−1), with the smallest C for which its assumption holds on these samples."""

    @property
    def spectral_ratio(self) -> float:
        return self.growth * self.fit.decay_rate

    @property
    def exponent(self) -> float:
        """α = 1 + log_r γ. Cost grows as K^α in the heavy-tailed regime."""
        return 1 + math.log(self.fit.decay_rate, self.growth) if self.fit.decay_rate else -math.inf

    @property
    def regime(self) -> str:
        """The balanced regime is the single point ρ = 1, which data can't establish."""
        return (
            "efficient"
            if self.growth * self.fit.high < 1
            else "heavy-tailed"
            if self.growth * self.fit.low > 1
            else "undecided"
        )


def efficiency(first_level: ArrayLike, levels: Sequence[int], runs: int = 1) -> Efficiency | None:
    """`first_level` holds, for each initially wrong sample, the size of the first geometric level that fixes it, or
    NaN."""
    sizes = np.asarray(first_level, float)
    step = np.where(np.isnan(sizes), np.nan, np.searchsorted(levels, sizes) + 1)
    if (fit := fit_decay(step, len(levels), runs)) is None:
        return None
    shares = np.bincount(np.nan_to_num(step, nan=len(levels)).astype(int) - 1, minlength=len(levels)) / len(step)
    decay = fit.decay_rate ** np.arange(len(levels))
    constant = np.max(shares[shares > 0] / decay[shares > 0])
    growth = (levels[-1] / levels[0]) ** (1 / (len(levels) - 1))
    return Efficiency(fit, growth, float(shares @ levels), float(constant * decay @ levels))


def hellman_raviv(conditional_entropy_bits: ArrayLike, shift_nats: ArrayLike = 0) -> NDArray[np.float64]:
    """Theorem 2: error ≤ H(Y | C̃) / 2 + √(ε / 2). The entropy must be in bits: in nats, a fair coin breaks the
    bound."""
    return np.asarray(conditional_entropy_bits, float) / 2 + np.sqrt(np.asarray(shift_nats, float) / 2)
