"""The part `bypass`: how much of a model's accuracy doesn't pass through the concepts.

It is the accuracy that is lost, in expectation, when each sample gets the prediction of another sample with the same
true concepts. It reads only predictions, so it sees all that reaches the head and nothing that the head ignores.
"""

from collections.abc import Iterator

import numpy as np
import torch

from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.runtime.arrays import Array
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

_LEAST_SAMPLES = 30


def concept_patterns(values: Array) -> Array:
    """Number the distinct rows of [N, K]. Being unknown counts as a value."""
    return np.unique(np.nan_to_num(values, nan=np.inf), axis=0, return_inverse=True)[1].reshape(-1)


def _matches(patterns: Array, these: Array, those: Array) -> Array:
    """Count for each sample [N] the samples with its pattern whose class in `those` is its class in `these`."""
    classes = max(these.max(), those.max()) + 1
    sought = patterns * classes + these
    present = np.sort(patterns * classes + those)
    return np.searchsorted(present, sought, "right") - np.searchsorted(present, sought)


def bypass_scores(patterns: Array, predicted: Array, labels: Array) -> Array:
    """[N] scores whose mean is the bypass. They are NaN where a pattern occurs once.

    A sample both receives predictions and gives its own to others. Its score counts both, so that the scores' spread
    is the sampling error.
    """
    is_right = (predicted == labels).astype(float)
    sizes = np.bincount(patterns)[patterns]
    others = np.maximum(sizes - 1, 1)
    received = (_matches(patterns, labels, predicted) - is_right) / others
    given = (_matches(patterns, predicted, labels) - is_right) / others
    of_pattern = np.bincount(patterns, received)[patterns] / sizes
    return np.where(sizes > 1, is_right - (received + given - of_pattern), np.nan)


def _bypass(seen: Observed, _: Context) -> Iterator[Measurement]:
    top = len(seen.order)
    labels = seen.truth.target.cpu().numpy()
    patterns = concept_patterns(seen.dataset.concept_values[seen.rows][:, seen.order])
    for name, corrected in (("bypass", 0), ("corrected_bypass", top)):
        scores = bypass_scores(patterns, seen.decided(corrected=corrected).argmax(1).cpu().numpy(), labels)
        if np.isfinite(scores).sum() >= _LEAST_SAMPLES:
            yield Measurement.mean_of(name, top, torch.from_numpy(scores))


_NEEDS = (Need.CLASSES, Need.CONCEPTS, Need.DISCRETE_CONCEPTS)
_SPECS = [
    MetricSpec(name, "bypass", "fraction", higher_is_better=False, needs=_NEEDS)
    for name in ("bypass", "corrected_bypass")
]
BYPASS = Part("bypass", _bypass, tuple(_SPECS), _NEEDS, has_scores=True)
