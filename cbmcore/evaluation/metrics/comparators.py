"""The part `comparators`: the columns of `data.comparators`, scored as a model of two classes is."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from cbmcore.evaluation.metrics.operating_point import RATES, decision_measurements, ranking_measurements
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.store.specs import MetricSpec, comparator_metric
from cbmcore.training.observed import Observed
from cbmcore.training.operating_threshold import choose_threshold, positive_subjects


def _comparators(seen: Observed, context: Context) -> Iterator[Measurement]:
    """Score each comparator.

    Validation says whether high or low values mean the positive class, and sets the threshold.
    """
    dataset = seen.dataset
    validation = context.observe("val")
    top = len(seen.order)
    is_positive = validation.truth.target.cpu() == dataset.positive
    target = seen.truth.target.cpu()
    for name, column in dataset.comparators:
        scores = torch.from_numpy(column).double()
        scores = scores * direction(scores[validation.rows], is_positive)
        subjects = positive_subjects(dataset, validation.rows)
        threshold = choose_threshold(scores[validation.rows], is_positive, dataset.wanted_sensitivity, subjects)
        predicted = torch.where(scores[seen.rows] > threshold, dataset.positive, 1 - dataset.positive)
        rates = [m for m in decision_measurements(predicted, target, dataset.positive, top) if m.metric in RATES]
        for measurement in (*rates, *ranking_measurements(scores[seen.rows], target == dataset.positive, top)):
            yield replace(measurement, metric=comparator_metric(name, measurement.metric))


def direction(scores: Tensor, is_positive: Tensor) -> int:
    """Return 1 if the positive samples tend to have the higher scores, and otherwise −1."""
    return -1 if ranking_measurements(scores, is_positive, 0)[0].value < 0.5 else 1


_SPEC = MetricSpec(
    comparator_metric("NAME", "auroc"), "comparators", "fraction", rate="over_samples", is_objective=False
)
COMPARATORS = Part("comparators", _comparators, (_SPEC,), (Need.TWO_CLASSES,), has_scores=True, stores_names=True)
