"""The part `operating_point`: for two classes, a threshold that is set on validation, and what it gives on test."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cbmcore.evaluation.measurement import Measurement
from cbmcore.evaluation.metrics.ranking import Ranked
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Part
from cbmcore.store.rows import Rows
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

_CURVE_POINTS = 200
RATES = ("sensitivity", "specificity", "positive_predictive_value", "negative_predictive_value")


def margins(output: Tensor, positive: int) -> Tensor:
    """[N] the log odds of the positive class. Unlike a probability, it doesn't saturate."""
    return (output[:, positive] - output[:, 1 - positive]).double()


def _counts_above(scores: Tensor, is_positive: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct scores, falling, and how many positives and negatives have at least each."""
    ranked, order = scores.cpu().sort(descending=True)
    ends_a_tie = torch.cat([ranked[:-1] > ranked[1:], torch.ones(1, dtype=torch.bool)])
    hits = is_positive.cpu()[order]
    return ranked[ends_a_tie], hits.cumsum(0)[ends_a_tie].double(), (~hits).cumsum(0)[ends_a_tie].double()


def choose_threshold(scores: Tensor, is_positive: Tensor, sensitivity: float | None) -> float:
    """The highest that has the wanted sensitivity, or else the one with the best balanced accuracy.

    It lies halfway to the next lower score. It is 0, which takes the likelier class, if a class has no sample here.
    """
    ranked, found, alarms = _counts_above(scores, is_positive)
    if not found[-1] or not alarms[-1] or len(ranked) == 1:
        return 0.0
    if sensitivity is None:
        place = int((found / found[-1] - alarms / alarms[-1]).argmax())
    else:
        place = int((found >= sensitivity * found[-1] - 1e-9).byte().argmax())
    return (ranked[place] + ranked[place + 1]).item() / 2 if place + 1 < len(ranked) else ranked[place].item() - 1


def binary_measurements(scores: Tensor, is_positive: Tensor, threshold: float, level: int) -> Iterator[Measurement]:
    """Each rate is a mean over its own samples, so the others have no score."""
    is_flagged = scores > threshold
    right = (is_flagged == is_positive).double()
    for name, among in zip(RATES, (is_positive, ~is_positive, is_flagged, ~is_flagged), strict=True):
        yield Measurement.mean_of(name, level, torch.where(among, right, math.nan))
    ranked = Ranked(scores, is_positive, torch.ones_like(is_positive))
    yield Measurement("positive_average_precision", level, ranked.average_precision().item(), ranked.precision_scores)
    yield Measurement("misses", level, (is_positive & ~is_flagged).sum().item())
    yield Measurement("false_alarms", level, (is_flagged & ~is_positive).sum().item())


def threshold_of(validation: Observed, level: int | None = None) -> float:
    dataset = validation.dataset
    scores = margins(validation.output(level), dataset.positive)
    return choose_threshold(scores, validation.truth.target == dataset.positive, dataset.wanted_sensitivity)


def _operating_point(seen: Observed, context: Context) -> Iterator[Measurement | Rows]:
    positive, top = seen.dataset.positive, len(seen.order)
    scores, is_positive = margins(seen.output(), positive), seen.truth.target == positive
    threshold = threshold_of(context.observe("val"))
    yield from binary_measurements(scores, is_positive, threshold, top)
    yield Measurement("threshold", top, torch.tensor(threshold).sigmoid().item())
    _, found, alarms = _counts_above(scores, is_positive)
    if found[-1] and alarms[-1]:
        kept = np.unique(np.linspace(0, len(found) - 1, _CURVE_POINTS).round().astype(int))
        curves = {
            "roc": (alarms / alarms[-1], found / found[-1]),
            "precision": (found / found[-1], found / (found + alarms)),
        }
        for series, (x, y) in curves.items():
            columns = {"series": series, "x": x.numpy()[kept], "y": y.numpy()[kept]}
            yield Rows("pictures", {"split": seen.split, "picture": "operating_point"} | columns)


_spec = partial(MetricSpec, part="operating_point", needs=(Need.TWO_CLASSES,), is_objective=False)
BINARY_SPECS = (
    *(_spec(name, unit="fraction") for name in RATES),
    _spec("positive_average_precision"),
    _spec("misses", higher_is_better=False),
    _spec("false_alarms", higher_is_better=False),
)
OPERATING_POINT = Part(
    "operating_point",
    _operating_point,
    (*BINARY_SPECS, _spec("threshold")),
    (Need.TWO_CLASSES,),
    has_scores=True,
    stores_names=True,
)
