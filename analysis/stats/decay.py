"""How fast the need for further corrections decays per concept (Matryoshka D.6), and the error bound."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

MIN_FIXED = 10


@dataclass(frozen=True)
class DecayFit:
    """P(first fixed at step i) = (1 − γ) γ^(i−1)."""

    decay_rate: float
    """γ by maximum likelihood. A sample that is never fixed counts as needing more than the last step."""
    low: float
    high: float
    """The 95% interval over samples, by Clopper and Pearson."""
    r_squared: float
    """Of the fitted counts per step against the observed ones."""
    log_count_rate: float
    log_count_r_squared: float
    """From a straight line through the logarithms of the non-zero counts, as we read D.6. It ignores unfixed
    samples."""
    wrong: int
    censored: int


def _counts(first_fix: ArrayLike, steps: int) -> NDArray[np.int64]:
    """Return [steps + 1] how many errors are first fixed at each step. The last counts those never fixed."""
    return np.bincount(np.nan_to_num(np.asarray(first_fix, float), nan=steps + 1).astype(int) - 1, minlength=steps + 1)


def fit_decay(first_fix: ArrayLike, steps: int, runs: int = 1) -> DecayFit | None:
    """Fit a geometric distribution to the step at which errors are first fixed. None if too few ever are.

    Args:
        first_fix: Each initially wrong sample's step from 1 to `steps`, or NaN if it is never fixed.
        steps: The last step.
        runs: How many runs on one test set were pooled. Those are no independent samples, so the interval counts as
            many as one run has.

    Examples:
        >>> first_fix = [1] * 80 + [2] * 40 + [3] * 20 + [np.nan] * 20
        >>> analysis.fit_decay(first_fix, steps=3).decay_rate
        0.5
    """
    from scipy.special import betaincinv

    counts = _counts(first_fix, steps)
    if counts[:-1].sum() < MIN_FIXED * runs or steps < 2:
        return None
    step = np.arange(1, steps + 1)
    total = counts.sum()

    def explained(observed: NDArray[np.generic], fitted: NDArray[np.generic]) -> float:
        seen = observed.astype(float)
        return float(1 - ((seen - fitted) ** 2).sum() / (seen.var() * len(seen))) if seen.var() else math.nan

    fixed = counts[:-1].sum()
    tries = counts @ np.append(step, steps)
    gamma = float(1 - fixed / tries)
    misses = (tries - fixed) / runs
    hits = fixed / runs
    low = betaincinv(misses, hits + 1, 0.025) if misses else 0
    high = betaincinv(misses + 1, hits, 0.975)
    seen = counts[:-1] > 0
    log_rate = math.nan
    log_fit = math.nan
    if seen.sum() > 1:
        logs = np.log(counts[:-1][seen])
        line = np.polyfit(step[seen], logs, 1)
        log_rate = math.exp(line[0])
        log_fit = explained(logs, np.polyval(line, step[seen]))
    fit = explained(counts[:-1], total * (1 - gamma) * gamma ** (step - 1))
    return DecayFit(gamma, float(low), float(high), fit, log_rate, log_fit, int(total), int(counts[-1]))


def hellman_raviv(conditional_entropy_bits: ArrayLike, shift_nats: ArrayLike = 0) -> NDArray[np.float64]:
    """Theorem 2: the best possible error ≤ H(Y | C̃) / 2 + √(ε / 2).

    The entropy must be in bits: in nats, a fair coin breaks the bound. It doesn't bound a given head's own error.
    """
    return np.asarray(conditional_entropy_bits, float) / 2 + np.sqrt(np.asarray(shift_nats, float) / 2)
