"""The part `calibration`: how well concept probabilities rank, and how well they are calibrated."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from statistics import fmean

from torch import Tensor

from cbmcore.evaluation.metrics.ranking import auroc
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed


def calibration_error(confidence: Tensor, right: Tensor, bins: int = 15) -> float:
    """ECE of the top probabilities [N], in equal-width bins."""
    index = ((confidence * bins).ceil().long() - 1).clamp(0, bins - 1)
    gaps = index.bincount((confidence - right.float()).double(), bins)
    return (gaps.abs().sum() / len(confidence)).item()


def brier(probabilities: Tensor, truth: Tensor) -> float:
    """Return one concept's Brier score, summed over its values [N, values].

    A single column stands for a binary concept.
    """
    return (probabilities - truth).square().sum(1).mean().item() * (2 if truth.shape[1] == 1 else 1)


def _calibration(seen: Observed, _: Context) -> Iterator[Measurement]:
    columns = seen.model.columns
    top = seen.model.levels[-1]
    truth, known, _target = seen.truth
    confidence = columns.confidence(seen.probabilities)
    right = columns.decode(seen.probabilities) == columns.decode(truth)
    errors = []
    scores = []
    for j, (start, stop) in enumerate(pairwise(columns.offsets)):
        rows = known[:, start]
        if not columns.continuous[start] and rows.any():
            errors.append(calibration_error(confidence[rows, j], right[rows, j]))
            scores.append(brier(seen.probabilities[rows, start:stop], truth[rows, start:stop]))
    if errors:
        areas = auroc(seen.probabilities.T, truth.T > 0.5, known.T)[~columns.continuous]
        yield Measurement("concept_auroc", top, areas.nanmean().item())
        yield Measurement("concept_ece", top, fmean(errors))
        yield Measurement("concept_brier", top, fmean(scores))


_NEEDS = (Need.CONCEPTS, Need.DISCRETE_CONCEPTS)
_spec = partial(MetricSpec, part="calibration", needs=_NEEDS)
CALIBRATION = Part(
    "calibration",
    _calibration,
    (
        _spec("concept_auroc", rate="over_samples"),
        _spec("concept_ece", higher_is_better=False),
        _spec("concept_brier", higher_is_better=False),
    ),
    needs=_NEEDS,
)
