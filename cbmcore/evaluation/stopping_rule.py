"""When to stop checking concepts, without knowing the label.

An expert corrects longer and longer prefixes, and stops at the first stage whose confidence reaches that stage's
threshold. The thresholds come from validation data: among the samples that get to a stage, those that stop there
are right at least as often as the target asks.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from cbmcore.evaluation.interventions import geometric_levels
from cbmcore.evaluation.metrics.spec import Measurement, MetricSpec, Need
from cbmcore.evaluation.part import Context, Part
from cbmcore.models.protocol import ConceptModel
from cbmcore.training.observed import Observed

TARGETS = (0.8, 0.9, 0.95, 0.99)


class Outcomes(NamedTuple):
    """Both are [stages, N]."""

    confidence: Tensor
    right: Tensor


def stages(model: ConceptModel, budget: int) -> list[tuple[int, int]]:
    """Each stage's number of checked concepts and its head. Before any check, the budget's own head answers."""
    sizes = model.levels if len(model.levels) > 1 else geometric_levels(model.levels[0])
    return [(0, budget), *((k, model.head_for(k)) for k in sizes if k < budget), (budget, budget)]


def outcomes(seen: Observed, plan: list[tuple[int, int]]) -> Outcomes:
    confidence, predicted = torch.stack([seen.output(head, k) for k, head in plan]).softmax(2).max(2)
    return Outcomes(confidence.cpu(), (predicted == seen.truth.target).cpu())


def calibrate(validation: Outcomes, target: float) -> list[float]:
    """The lowest threshold per stage that meets the target. Above 1 means never stop; the last stage always does."""
    going = torch.ones(validation.right.shape[1], dtype=torch.bool)
    thresholds = []
    for confidence, right in zip(validation.confidence[:-1], validation.right, strict=False):
        ranked, order = confidence[going].sort(descending=True)
        # One extra error is counted, so that a lucky handful at the top can't open a stage.
        accuracy = right[going][order].cumsum(0) / torch.arange(2, len(order) + 2)
        ends_a_tie = ranked > torch.cat([ranked[1:], torch.tensor([-math.inf])])
        allowed = ranked[(accuracy >= target) & ends_a_tie]
        thresholds.append(allowed[-1].item() if len(allowed) else 2.0)
        going &= confidence < thresholds[-1]
    return [*thresholds, 0.0]


def walk(stop: Tensor, right: Tensor, plan: list[tuple[int, int]]) -> tuple[float, float]:
    """The mean number of concepts checked, and the accuracy, when each sample ends at its first `stop` [stages, N]."""
    end = torch.cat([stop[:-1], torch.ones_like(stop[-1:])]).byte().argmax(0)
    checked = torch.tensor([k for k, _ in plan])[end]
    return checked.double().mean().item(), right.gather(0, end[None]).double().mean().item()


def _measure(seen: Observed, context: Context) -> Iterator[Measurement]:
    top = seen.model.levels[-1]
    plan = stages(seen.model, top)
    validation = outcomes(context.observe("val"), plan)
    confidence, right = outcomes(seen, plan)
    for (checked, _), hits in zip(plan, right, strict=True):
        yield Measurement("budget_accuracy", checked, hits.double().mean().item())

    stops = {f"rule@{t}": confidence >= torch.tensor(calibrate(validation, t))[:, None] for t in TARGETS}
    stops["lazy"] = right  # The paper's rule, which knows the label.
    for rule, stop in stops.items():
        mean_checked, accuracy = walk(stop, right, plan)
        yield Measurement(f"{rule}_checked", top, mean_checked)
        yield Measurement(f"{rule}_accuracy", top, accuracy)


_NEEDS = (Need.CLASSES, Need.CONCEPTS)


def _specs() -> Iterator[MetricSpec]:
    spec = partial(MetricSpec, part="stopping_rule", needs=_NEEDS, is_objective=False)
    yield spec("budget_accuracy", unit="fraction")
    for rule, target in [*((f"rule@{target}", target) for target in TARGETS), ("lazy", None)]:
        yield spec(f"{rule}_checked", higher_is_better=False, target=target)
        yield spec(f"{rule}_accuracy", unit="fraction", target=target)


STOPPING_RULE = Part("stopping_rule", _measure, tuple(_specs()), needs=_NEEDS)
