"""The parts `test_set:NAME`: a run's main scores on one set of `data.test_sets`."""

from dataclasses import replace
from functools import partial

import numpy as np

from cbmcore.evaluation.curves.corrections import mean_curve, policy_part
from cbmcore.evaluation.metrics.imbalance import IMBALANCE
from cbmcore.evaluation.metrics.operating_point import OPERATING_POINT
from cbmcore.evaluation.metrics.task import LEVELS
from cbmcore.evaluation.needs import Need, are_met
from cbmcore.evaluation.part import Context, Measurement, Part, PartOutput
from cbmcore.evaluation.policies.policy import parse_policy
from cbmcore.store.rows import Rows
from cbmcore.store.specs import MetricSpec, on_test_set
from cbmcore.training.observed import Observed

TEST_SET_PREFIX = "test_set:"
_PARTS = (LEVELS, IMBALANCE, OPERATING_POINT)
_BALANCED_SAMPLES = MetricSpec("balanced_samples")
_AREA = MetricSpec("correction_auc", unit="fraction", needs=(Need.CONCEPTS,))
"""It comes first, so that it serves as the spec of every policy's area."""


def further_set_part(name: str) -> Part:
    part = TEST_SET_PREFIX + name
    plain = [_AREA, *(spec for source in _PARTS for spec in source.metrics), _BALANCED_SAMPLES]
    specs = [replace(s, name=on_test_set(name, s.name), part=part, test_set=name, is_objective=False) for s in plain]
    return Part(part, partial(_on_further_set, name), tuple(specs), is_random=True, has_scores=True)


def _on_further_set(name: str, seen: Observed, context: Context) -> PartOutput:
    """Measure the rows of a further set. The decision rule and the policies' settings are those of validation."""
    top = len(seen.order)
    found = [item for part in _PARTS if are_met(part.needs, seen) for item in part.compute(seen, context)]
    measurements = [item for item in found if isinstance(item, Measurement)]
    if seen.model.is_classifier:
        counts = seen.truth.target.unique(return_counts=True)[1].double()
        measurements.append(Measurement(_BALANCED_SAMPLES.name, top, len(counts) ** 2 / (1 / counts).sum().item()))
    for policy in map(parse_policy, context.policies):
        part = policy_part(policy)
        if are_met(part.needs, seen) and not policy.has_real_answers:
            measurements.append(Measurement.mean_of(part.metrics[0].name, top, mean_curve(seen, policy, context).areas))
    yield from (replace(measurement, metric=on_test_set(name, measurement.metric)) for measurement in measurements)

    subjects = seen.rows if seen.dataset.groups is None else seen.dataset.groups[seen.rows]
    listing = {"metric": "samples", "samples": np.array([seen.rows]), "groups": np.array([subjects])}
    yield Rows("sample_scores", {"split": seen.split, "part": TEST_SET_PREFIX + name} | listing)
