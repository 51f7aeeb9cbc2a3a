"""The part `questions`: ask by `information`, and stop at a confidence that is set on validation."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from cbmcore.evaluation.curves.interventions import PolicyTuning, Simulation
from cbmcore.evaluation.curves.stopping_rule import TARGETS, Outcomes, walk
from cbmcore.evaluation.needs import Need
from cbmcore.evaluation.part import Context, Measurement, Part
from cbmcore.evaluation.policies.information import INFORMATION
from cbmcore.store.specs import MetricSpec
from cbmcore.training.observed import Observed

_THRESHOLDS = (0.0, *torch.linspace(-2, 12, 141).sigmoid().tolist(), 2.0)


def interviews(seen: Observed) -> Outcomes:
    """Return the model's confidence and correctness after each number of questions."""
    return Outcomes(*Simulation(seen, INFORMATION, PolicyTuning()).verdicts())


def _stopped(outcomes: Outcomes, threshold: float) -> tuple[Tensor, Tensor]:
    """Each sample's number of questions, and whether it is then right."""
    plan = [(asked, 0) for asked in range(len(outcomes.right))]
    return walk(outcomes.confidence >= threshold, outcomes.right, plan)


def stopping_confidence(validation: Outcomes, target: float) -> float:
    """Return the lowest confidence at which stopping reaches the target accuracy on validation, with one error to
    spare.

    If none does, return the lowest that reaches the best accuracy.
    """
    samples = validation.right.shape[1]
    hits = [_stopped(validation, threshold)[1].sum().item() for threshold in _THRESHOLDS]
    needed = min(target * (samples + 1), max(hits))
    return next(threshold for threshold, count in zip(_THRESHOLDS, hits, strict=True) if count >= needed)


def _questions(seen: Observed, context: Context) -> Iterator[Measurement]:
    validation = interviews(context.observe("val").labelled())
    outcomes = interviews(seen)
    for target in TARGETS:
        asked, right = _stopped(outcomes, stopping_confidence(validation, target))
        yield Measurement.mean_of(f"ask@{target}_checked", len(seen.order), asked)
        yield Measurement.mean_of(f"ask@{target}_accuracy", len(seen.order), right)


_NEEDS = (Need.CLASSES, Need.CONCEPTS, Need.ANSWER_CHANCES)
_spec = partial(MetricSpec, part="questions", needs=_NEEDS, is_objective=False)
_SPECS = [
    *(_spec(f"ask@{target}_checked", higher_is_better=False, target=target) for target in TARGETS),
    *(_spec(f"ask@{target}_accuracy", unit="fraction", rate="over_samples", target=target) for target in TARGETS),
]
QUESTIONS = Part("questions", _questions, tuple(_SPECS), _NEEDS, has_scores=True)
