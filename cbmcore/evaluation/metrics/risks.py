"""How true some risks are, and what acting on them is worth."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from cbmcore.evaluation.measurement import Measurement
from cbmcore.training.logistic import fit_logistic, information

_MOST_BINS = 10
_LEAST_IN_A_BIN = 20


def risk_measurements(log_odds: Tensor, is_positive: Tensor, level: int) -> Iterator[Measurement]:
    """Yield the Brier score, and the calibration's intercept and slope. True risks have 0 and 1 for those.

    The intercept is fitted with the slope held at 1. Risks that separate the classes have no slope.
    """
    log_odds = log_odds.cpu()
    is_positive = is_positive.cpu()
    outcomes = is_positive.double()
    ones = torch.ones_like(log_odds)
    yield Measurement.mean_of("brier", level, (log_odds.sigmoid() - outcomes).square())
    if is_positive.all() or not is_positive.any():
        return
    yield _first_coefficient("calibration_intercept", level, ones[:, None], outcomes, log_odds)
    ill = log_odds[is_positive]
    well = log_odds[~is_positive]
    if ill.min() < well.max() and well.min() < ill.max():
        yield _first_coefficient("calibration_slope", level, torch.stack([log_odds, ones], 1), outcomes, 0 * ones)


def _first_coefficient(metric: str, level: int, design: Tensor, outcomes: Tensor, offset: Tensor) -> Measurement:
    """A sample's score is the coefficient plus its influence on it."""
    coefficients = fit_logistic(design, outcomes, offset)
    fitted = design @ coefficients + offset
    gradients = design * (outcomes - fitted.sigmoid())[:, None]
    scores = coefficients[0] + torch.linalg.solve(information(design, fitted), gradients.T)[0]
    return Measurement(metric, level, coefficients[0].item(), lambda: scores)


def calibration_points(risks: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean risk and the rate in each of up to ten equally large bins."""
    bins = risks.argsort(stable=True).tensor_split(min(_MOST_BINS, math.ceil(len(risks) / _LEAST_IN_A_BIN)))
    mean_risks = torch.stack([risks[rows].mean() for rows in bins])
    return mean_risks, torch.stack([is_positive[rows].double().mean() for rows in bins])


def net_benefits(risks: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor]:
    """Return the decision curve of Vickers and Elkin (2006): at each threshold, the share of samples that are rightly
    flagged, less the share of false alarms weighted by the threshold's odds."""
    thresholds = torch.arange(1, 100, dtype=torch.double) / 100
    found, alarms = (
        len(of_class) - torch.searchsorted(of_class.sort().values, thresholds, right=True)
        for of_class in (risks[is_positive], risks[~is_positive])
    )
    return thresholds, (found - alarms * thresholds / (1 - thresholds)) / len(risks)
