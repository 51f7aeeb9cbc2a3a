"""The part `operating_point`: for two classes, what the decision rule gives, and how true the risks are."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cbmcore.evaluation.measurement import Measurement
from cbmcore.evaluation.metrics.ranking import Ranked
from cbmcore.evaluation.metrics.risks import calibration_points, net_benefits, risk_measurements
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Part
from cbmcore.store.rows import Rows
from cbmcore.store.specs import MetricSpec
from cbmcore.training.decision_rule import margins
from cbmcore.training.observed import Observed
from cbmcore.training.operating_threshold import counts_above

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
    *(_spec(name, unit="fraction") for name in RATES),
    _spec("positive_average_precision"),
    _spec("misses", higher_is_better=False),
    _spec("false_alarms", higher_is_better=False),
)
_SPECS = (
    *(replace(s, is_objective=True, each_epoch=True) if s.name == "specificity" else s for s in BINARY_SPECS),
    *(_spec(f"corrected_{name}", unit="fraction", needs=(Need.TWO_CLASSES, Need.CONCEPTS)) for name in RATES[:2]),
    _spec("threshold"),
    _spec("brier", higher_is_better=False),
    _spec("calibration_slope"),
    _spec("calibration_intercept"),
)
OPERATING_POINT = Part(
    "operating_point", _operating_point, _SPECS, (Need.TWO_CLASSES,), has_scores=True, stores_names=True
)
