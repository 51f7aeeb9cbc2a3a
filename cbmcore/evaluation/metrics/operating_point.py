"""The part `operating_point`: for two classes, what the decision rule gives, and how true the risks are."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cbmcore.evaluation.metrics.ranking import Ranked
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.store.rows import Rows
from cbmcore.store.specs import MetricSpec
from cbmcore.training.decision_rule import fit_logistic, information, margins
from cbmcore.training.observed import Observed
from cbmcore.training.operating_threshold import counts_above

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


_CURVE_POINTS = 200
RATES = ("sensitivity", "specificity", "positive_predictive_value", "negative_predictive_value")


def decision_measurements(predicted: Tensor, target: Tensor, positive: int, level: int) -> Iterator[Measurement]:
    """Each rate is a mean over its own samples, so the others have no score. A sample may have neither class."""
    is_positive = target == positive
    is_flagged = predicted == positive
    is_cleared = predicted == 1 - positive
    right = (predicted == target).double()
    for name, among in zip(RATES, (is_positive, ~is_positive, is_flagged, is_cleared), strict=True):
        yield Measurement.mean_of(name, level, torch.where(among, right, math.nan))
    yield Measurement("misses", level, (is_positive & ~is_flagged).sum().item())
    yield Measurement("false_alarms", level, (is_flagged & ~is_positive).sum().item())


def ranking_measurements(scores: Tensor, is_positive: Tensor, level: int) -> tuple[Measurement, Measurement]:
    """Return the ROC area and the average precision."""
    ranked = Ranked(scores, is_positive, torch.ones_like(is_positive))
    return (
        Measurement("auroc", level, ranked.auroc().item(), ranked.auroc_scores),
        Measurement("positive_average_precision", level, ranked.average_precision().item(), ranked.precision_scores),
    )


def _operating_point(seen: Observed, context: Context) -> Iterator[Measurement | Rows]:
    rule = seen.rule()
    top = len(seen.order)
    target = seen.truth.target
    if rule is None:
        return
    yield from decision_measurements(seen.decided().argmax(1), target, rule.positive, top)
    if context.in_training:
        return
    if seen.is_correctable:
        corrected = decision_measurements(seen.decided(corrected=top).argmax(1), target, rule.positive, top)
        yield from (replace(m, metric=f"corrected_{m.metric}") for m in corrected if m.metric in RATES[:2])
    log_odds = rule.log_odds(margins(seen.output(), rule.positive))
    is_positive = target == rule.positive
    yield Measurement("threshold", top, rule.threshold_risk)
    yield ranking_measurements(log_odds, is_positive, top)[1]
    yield from risk_measurements(log_odds, is_positive, top)
    for series, (x, y) in _curves(log_odds.cpu(), is_positive.cpu()).items():
        columns = {"series": series, "x": x.numpy(), "y": y.numpy()}
        yield Rows("pictures", {"split": seen.split, "picture": "operating_point"} | columns)


def _curves(log_odds: Tensor, is_positive: Tensor) -> dict[str, tuple[Tensor, Tensor]]:
    _, found, alarms = counts_above(log_odds, is_positive)
    if not found[-1] or not alarms[-1]:
        return {}
    kept = torch.from_numpy(np.unique(np.linspace(0, len(found) - 1, _CURVE_POINTS).round().astype(int)))
    sensitivity = found[kept] / found[-1]
    risks = log_odds.sigmoid()
    return {
        "roc": (alarms[kept] / alarms[-1], sensitivity),
        "precision": (sensitivity, (found / (found + alarms))[kept]),
        "calibration": calibration_points(risks, is_positive),
        "net_benefit": net_benefits(risks, is_positive),
        "flag_all": net_benefits(torch.ones_like(risks), is_positive),
    }


_spec = partial(MetricSpec, part="operating_point", needs=(Need.TWO_CLASSES,), is_objective=False)
BINARY_SPECS = (
    *(_spec(name, unit="fraction", rate="over_samples") for name in RATES),
    _spec("positive_average_precision", rate="over_samples"),
    _spec("misses", higher_is_better=False),
    _spec("false_alarms", higher_is_better=False),
)
_SPECS = (
    *(replace(s, is_objective=True, each_epoch=True) if s.name == "specificity" else s for s in BINARY_SPECS),
    *(
        _spec(f"corrected_{name}", unit="fraction", rate="over_samples", needs=(Need.TWO_CLASSES, Need.CONCEPTS))
        for name in RATES[:2]
    ),
    _spec("threshold"),
    _spec("brier", higher_is_better=False),
    _spec("calibration_slope"),
    _spec("calibration_intercept"),
)
OPERATING_POINT = Part(
    "operating_point", _operating_point, _SPECS, (Need.TWO_CLASSES,), has_scores=True, stores_names=True
)
